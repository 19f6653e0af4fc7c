"""Writes the reference pages beside this file from the code: `python docs/reference/generate.py`."""

import inspect
import json
from argparse import SUPPRESS, Action, ArgumentParser, _HelpAction, _SubParsersAction
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from prm.settings import MAY_CHANGE
from prm_cli.help import SETTINGS, Setting
from prm_cli.parser import build_parser
from prm_recipes.recipe import Recipe
from prm_serve.config import AppConfig
from prm_serve.routes import chat, peers, scoring
from prm_serve.routes.api import make_api
from prm_serve.routes.guard import OPEN_ROUTES, Queue
from prm_serve.routes.keys import Keys
from prm_serve.routes.metrics import Metrics
from prm_serve.routes.request_log import RequestLog

Schema = dict[str, Any]
Blocks = Iterator[str]

NOTICE = "<!-- Generated from the code by docs/reference/generate.py. Do not edit. -->"
SHARED_FLAGS = "for every command"
TYPES = {"string": "text", "boolean": "true or false", "object": "mapping"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}

COMMANDS_INTRO = """\
This page has the same text as `prm COMMAND --help`. [Commands and recipes](../commands.md) explains what
all commands share. A flag whose meaning ends with a setting is short for that [setting](settings.md)."""

SETTINGS_INTRO = """\
These are all the keys of a [recipe](../commands.md#recipes). Give one on the command line as
`train.lora.rank=16`, or in a YAML file as `train: {lora: {rank: 16}}`. At a terminal,
`prm COMMAND --settings` lists the keys that a command reads.

A default of `null` means that the setting is not set, and its meaning says what happens then. A shipped
recipe has its own values for some settings. A stopped job refuses to continue if a setting that decides its
result has changed. The settings marked † are left out of that comparison."""

ROUTES_INTRO = """\
These are the routes of `prm serve`. [The HTTP API](../api.md) and [chat completions](../chat.md) have
examples. Bodies are JSON, sent as `application/json`. If the service has an API key, send it as
`Authorization: Bearer KEY`."""

ERRORS_INTRO = """\
Any route may answer with these statuses. The body of an error is `{"detail": ...}`. Chat completions and
`/v1/models` use OpenAI's form instead, and `/pooling` gives its own errors in vLLM's form."""


def described(text: str | None, what: str) -> str:
    if not (text and text.strip()):
        raise ValueError(f"{what} has no description.")
    return text


def table(header: str, rows: Iterable[Iterable[str]]) -> str:
    names = header.split(", ")
    lines = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in [names, *rows]]
    lines.insert(1, ["---"] * len(names))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def link(heading: str, page: str = "") -> str:
    anchor = "".join(c for c in heading.lower().replace(" ", "-") if c.isalnum() or c in "-_")
    return f"[{heading}]({page}#{anchor})"


def code(text: str) -> str:
    return text and f"`{text}`"


def spelled(value: object) -> str:
    return code(value if isinstance(value, str) and value else json.dumps(value))


def type_of(schema: Schema, headings: dict[str, str]) -> str:
    """A JSON schema's type in words. A class links to the heading that `headings` has for its name."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return link(headings[name])
    if options := schema.get("anyOf") or schema.get("oneOf"):
        bounds = {key: schema[key] for key in BOUNDS if key in schema}
        return " or ".join(type_of(one | bounds, headings) for one in options if one.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(map(spelled, schema.get("enum") or [schema["const"]]))
    if "prefixItems" in schema:
        return f"pair of {type_of(schema['prefixItems'][0], headings)}s"
    if schema.get("type") == "array":
        most = f"up to {schema['maxItems']:,} " if "maxItems" in schema else ""
        items = type_of(schema["items"], headings)
        plural = {"text": "texts", "integer": "integers", "number": "numbers", "mapping": "mappings"}
        return f"list of {most}{f'({items})' if ' ' in items else plural.get(items, items)}"
    if keys := schema.get("propertyNames", {}).get("enum"):
        return f"mapping from {', '.join(map(spelled, keys))} to text"
    limits = [f"{sign} {schema[key]:,}".removesuffix(".0") for key, sign in BOUNDS.items() if key in schema]
    limits += [f"a multiple of {schema['multipleOf']:g}"] if "multipleOf" in schema else []
    kind = schema.get("type", "string")  # in Python such a setting may also be a function or a class
    return f"{TYPES.get(kind, kind)} {' and '.join(limits)}".strip()


def commands(parser: ArgumentParser) -> Iterator[tuple[ArgumentParser, str]]:
    """Every command under this parser, with its one-line summary."""
    for action in parser._actions:
        if isinstance(action, _SubParsersAction):
            for entry in action._choices_actions:
                command = action.choices[entry.dest]
                yield command, described(entry.help, command.prog)
                yield from commands(command)


def flag_table(command: ArgumentParser, shared: bool) -> str:
    def row(action: Action) -> list[str]:
        value = "|".join(action.choices) if action.choices else str(action.metavar or action.dest.upper())
        value = {0: "", "?": f"[{value}]"}.get(action.nargs, value)
        usage = " ".join([*action.option_strings, value]).strip()
        meaning = described(action.help, f"{command.prog} {usage}") % vars(action)
        return [code(usage), "**Required.** " * action.required + meaning]

    groups = [group for group in command._action_groups if (group.title == SHARED_FLAGS) == shared]
    actions = [action for group in groups for action in group._group_actions if action.help != SUPPRESS]
    rows = [row(one) for one in actions if not isinstance(one, _HelpAction | _SubParsersAction)]
    return table("Flag, Meaning", rows) if rows else ""


def commands_page() -> Blocks:
    found = list(commands(build_parser()))
    yield from ("# Commands", NOTICE, COMMANDS_INTRO)
    yield table("Command, What it does", [(link(command.prog), summary) for command, summary in found])
    yield from ("## Flags of every command", flag_table(found[0][0], shared=True))
    for command, _ in found:
        about, examples = described(command.description, command.prog).split("\n\n")
        lines = "\n".join(line.strip() for line in examples.splitlines()[1:])
        yield from (f"## {command.prog}", about, f"```bash\n{lines}\n```", flag_table(command, shared=False))
        if sections := command.get_default("sections"):
            headings = sorted({key if SETTINGS[key].section else "general" for key in sections})
            yield f"Settings: {', '.join(link(heading, 'settings.md') for heading in headings)}."


def settings_page() -> Blocks:
    schema = Recipe.model_json_schema()
    # A class that is nested in several places is printed once, under its shortest key.
    places: dict[str, list[Setting]] = {}
    for setting in sorted(SETTINGS.values(), key=lambda one: one.key.count(".")):
        if setting.section:
            places.setdefault(setting.section.__name__, []).append(setting)
    headings = {name: found[0].key for name, found in places.items()}

    def rows(settings: Iterable[Setting], owner: Schema) -> str:
        cells = [
            [
                code(one.key) + " †" * (MAY_CHANGE in one.field.metadata),
                type_of(owner["properties"][one.key.rpartition(".")[2]], headings),
                "required" if one.field.is_required() else code(one.default),
                described(one.meaning, one.key),
            ]
            for one in settings
        ]
        return table("Key, Values, Default, Meaning", cells)

    tops = [SETTINGS[key] for key in sorted(Recipe.model_fields)]
    sections = [top for top in tops if top.section]
    yield from ("# Settings", NOTICE, SETTINGS_INTRO)
    yield f"Sections: {', '.join(map(link, ['general', *(section.key for section in sections)]))}."
    yield from ("## general", "These keys are at the top level of a recipe.")
    yield rows([top for top in tops if not top.section], schema)
    for setting in (one for section in sections for one in section.walk()):
        if setting.section and headings[name := setting.section.__name__] == setting.key:
            yield f"{'###' if '.' in setting.key else '##'} {setting.key}"
            yield described(setting.meaning, setting.key)
            if others := places[name][1:]:
                yield f"The same keys also go under {', '.join(code(other.key) for other in others)}."
            yield rows(setting.children(), schema["$defs"][name])


def routes_page() -> Blocks:
    metrics = Metrics()
    api = make_api(None, Keys(), Queue(AppConfig(), metrics), metrics, RequestLog(collected=False))
    schema = api.openapi()
    models = schema["components"]["schemas"]
    common = {str(status): one["description"] for status, one in api.router.responses.items()}
    routes = {
        (verb.upper(), path): one for path, all_ in schema["paths"].items() for verb, one in all_.items()
    }
    for route in (route for module in (scoring, peers, chat) for route in module.router.routes):
        if not route.include_in_schema:
            routes[min(route.methods), route.path] = {"description": inspect.getdoc(route.endpoint)}
    routes["GET", api.openapi_url] = {"description": "Give the OpenAPI schema of these routes."}
    # Objects with fields. A class that only chooses between others, as /v1/rank's body does, is spelled out.
    headings = {name: name for name in models if "properties" in models[name] and "Validation" not in name}

    def body(part: Schema) -> str:
        found = part.get("content", {}).get("application/json", {}).get("schema", {})
        name = found.get("$ref", "").rpartition("/")[2]
        return name and type_of(found if name in headings else models[name], headings)

    def fields(properties: Schema, required: Iterable[str], owner: str) -> str:
        cells = [
            [
                code(name),
                type_of(one, headings),
                "required" if name in required else spelled(one["default"]) if "default" in one else "",
                described(one.get("description"), f"{owner}.{name}"),
            ]
            for name, one in properties.items()
        ]
        return table("Field, Values, Default, Meaning", cells)

    yield from ("# Routes", NOTICE, ROUTES_INTRO)
    summaries = {
        key: described(one.get("description"), key[1]).partition("\n")[0] for key, one in routes.items()
    }
    yield table("Route, What it does", [(link(" ".join(key)), text) for key, text in summaries.items()])
    invalid = {"422": "The body does not fit the route's fields. Chat completions answer 400 instead."}
    yield from ("## Errors", ERRORS_INTRO, table("Status, Meaning", sorted((common | invalid).items())))
    for (verb, path), route in routes.items():
        yield f"## {verb} {path}"
        yield route["description"] + " It needs no key." * (path in OPEN_ROUTES)
        replies = route.get("responses", {})
        parts = {"Request": body(route.get("requestBody", {})), "Reply": body(replies.get("200", {}))}
        yield " ".join(f"{name}: {kind}." for name, kind in parts.items() if kind)
        if query := {
            one["name"]: one["schema"] for one in route.get("parameters", ()) if one["in"] == "query"
        }:
            yield from ("The URL may also have these query parameters:", fields(query, (), path))
        own = [
            (status, one["description"]) for status, one in replies.items() if status not in ("200", "422")
        ]
        if own := sorted(set(own) - common.items()):
            yield table("Status, Meaning", own)
    yield from ("## Objects", "In a reply, a field marked as required is always present.")
    for name in sorted(headings):
        yield from (f"### {name}", models[name].get("description", ""))
        yield fields(models[name]["properties"], models[name].get("required", ()), name)


def pages() -> dict[str, str]:
    """Each page's text, by its file's name. It raises if anything has no description."""
    made = {"commands.md": commands_page(), "settings.md": settings_page(), "routes.md": routes_page()}
    return {name: "\n\n".join(filter(None, blocks)) + "\n" for name, blocks in made.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
