"""Telling `verl_steps` an agent's turns and tools. verl 0.9.1 gives a reward manager neither."""

import json
from typing import Any

from verl.experimental.agent_loop import tool_agent_loop

from prm.text.messages import Tools

TURNS_KEY = "prm_turns"


def with_turns(output: Any, tools: Tools | None = None) -> Any:
    """Mark an agent loop's finished `AgentLoopOutput`. A loop must do so always, even after one turn."""
    output.extra_fields[TURNS_KEY] = json.dumps({"mask": output.response_mask, "tools": tools})
    return output


class ToolAgentLoop(tool_agent_loop.ToolAgentLoop):
    """verl's own loop, with its output marked."""

    async def run(self, sampling_params: dict[str, Any], *more: Any, **columns: Any) -> Any:
        schemas = dict(zip(self.tools, self.tool_schemas, strict=True))
        chosen = (columns.get("extra_info") or {}).get("tool_selection") or schemas
        tools = [schemas[name] for name in dict.fromkeys(chosen) if name in schemas]
        return with_turns(await super().run(sampling_params, *more, **columns), tools)
