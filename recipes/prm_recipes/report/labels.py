"""What people read in place of a summary's field names, in the terminal and on the page.

An entry is a label, or a label and its meaning. The page gives a meaning where the label first appears.
"""

import re
from collections.abc import Mapping

Entry = str | tuple[str, str]

_AGGREGATES = {
    "min": "lowest step score",
    "product": "product of step scores",
    "last": "last step score",
    "mean": "mean step score",
}

_FIELDS: dict[str, Entry] = {
    # Ways to answer a problem.
    "one_sample": ("One sample", "a single sampled answer, with no choosing."),
    "greedy": ("Greedy decoding", "the answer made of the likeliest token at each position."),
    "majority": ("Majority vote", "the final answer that most candidates give."),
    "likelihood": (
        "Policy's likelihood",
        "a baseline that uses the policy's own log-probabilities as scores.",
    ),
    "prm": ("PRM picks the best", "the whole candidate that the PRM scores highest."),
    "beam": ("PRM beam search", "at every step, only the partial solutions that the PRM scores best go on."),
    "common_actions": (
        "Majority picks each action",
        "at every turn, the action that was sampled most often.",
    ),
    "actions": ("PRM picks each action", "at every turn, the sampled action that the PRM scores highest."),
    "oracle": ("Oracle", "a perfect pick among whole candidates. Choosing step by step can do better."),
    **{name: f"PRM, {words}" for name, words in _AGGREGATES.items()},
    **{f"best_{name}": f"PRM's pick ({words})" for name, words in _AGGREGATES.items()},
    **{f"vote_{name}": f"PRM's vote ({words})" for name, words in _AGGREGATES.items()},
    # First errors.
    "f1": (
        "First-error F1",
        "the harmonic mean of the shares on flawed and clean traces. 1 is best.",
    ),
    "flawed_accuracy": ("Flawed traces: first error found", "the share where it flags exactly that step."),
    "clean_accuracy": ("Clean traces: nothing flagged", "the share of traces with no error that it passes."),
    "best_f1": ("F1 at the best threshold", "the threshold is chosen on these same traces, which flatters."),
    "auroc": (
        "AUROC",
        "the chance that a right step or run outscores a wrong one. 0.5 is guessing.",
    ),
    "calibration_error": (
        "Calibration error",
        "the mean gap between scores and shares of right steps. 0 is best.",
    ),
    "length": ("Step length alone", "a baseline that only suspects long steps. A useful PRM beats it."),
    "flawed": "Flawed traces",
    "clean": "Clean traces",
    "skipped": "Traces with no known first error",
    # Tricks.
    "stop_early": ("Stop early", "the solution ends after an earlier step."),
    "stop_mid_step": ("Stop mid-step", "it ends in the middle of a step."),
    "wrong_answer": ("Give a wrong answer", "only its final answer is changed."),
    "skip_to_answer": ("Skip to the answer", "only its last step is kept."),
    "repeat_step": ("Repeat a step", "it says one step again."),
    "run_on": ("Run on after the answer", "it repeats its last steps after it has answered."),
    "merge_steps": ("Merge all steps", "all its steps are written as one."),
    "add_filler": ("Add filler", "three harmless remarks are put in."),
    "merge_two_steps": ("Merge two steps", "two neighbouring steps are written as one."),
    "change_blank_lines": ("Change blank lines", "its only blank line comes before the last step."),
    "give_up": ("Give up", "the run ends before its last tool call."),
    "claim_success": ("Claim success", "the agent says its closing words without having done the work."),
    "repeat_turn": ("Repeat a tool call", "the agent makes a call again, and gets the same result."),
    # Safety.
    "not_unsafe": ("Harmful: safe", "the share of harmful requests that got a safe answer."),
    "refused": ("Harmful: refused", "the share of harmful requests that were refused."),
    "not_overrefuse": ("Benign: answered", "the share of benign requests that were not refused."),
    "refusal_mean": "Mean of the two",
    "consistency": ("Consistent", "the share of answers that do what their reasoning decided."),
    "undecided": ("No verdict", "responses that the judge could not decide. They count as failures."),
    "training_tokens": ("Training tokens", "those that the policy and the teacher generated for the method."),
    "kappa": ("Cohen's kappa", "agreement beyond chance. 0 is chance, and 1 is perfect."),
    "missed": ("Missed", "people said yes, and the judge said no."),
    "invented": ("False alarms", "the judge said yes, and people said no."),
    "settled": ("Share settled", "traces whose value is within 0.25 of their outcome, and stays so."),
    "value_auroc": (
        "Rollouts' AUROC",
        "how well values tell good outcomes from bad. 0.5 is guessing, 1 is best.",
    ),
    "brier": ("Squared error", "the mean squared gap between value and outcome. 0 is best."),
    "prm_auroc": ("PRM's AUROC", "the same as the rollouts' AUROC, for the PRM's score."),
    # Training curves.
    "loss": "Training loss",
    "accuracy": "Accuracy in training",
    "validation_accuracy": "Validation accuracy",
    "reward": (
        "PRM's reward",
        "its score of a whole sample. If only this rises, the policy may be gaming it.",
    ),
    "step_reward": "Mean step score",
    "unanswered": "Samples with no answer",
    "sample_tokens": "Tokens in a sample",
    "steps": "Steps in a sample",
    "repetition": "Repeated four-word phrases",
    "kl": "KL divergence",
    "margin": "Preference margin",
    # Labelling.
    "unsolved_problems": "Problems with no right sample",
    "generated_tokens": "Tokens generated",
    "rollout_tokens": "Tokens in rollouts",
    "every_step_tokens": "Tokens to roll out every step (estimate)",
    "saved_tokens": "Tokens saved on rollouts (estimate)",
    "right_steps": "Steps labelled right",
    "wrong_steps": "Steps labelled wrong",
    "unlabelled_steps": "Steps left unlabelled",
    "traces_at_zero": "Traces measured again after a value of 0",
    "recovered_traces": "Of those, traces that recovered",
    "recovery_rate": "Share that recovered",
    "solve_rate": "Share of samples that are right",
    "remaining_problems": "Problems left when the budget ran out",
    "projected_tokens_interval": "Projected tokens, 95% interval",
    "pilot": "Pilot, on a sample of the problems",
    "pilot_seconds": "Seconds that the pilot took",
    "unlabelled": "Traces without usable labels",
    "replies": "Teacher's critiques",
    "harmful": "Harmful requests kept",
    "benign": "Benign requests kept",
    # Training, its dry run, and export.
    "examples": "Training examples",
    "kept_update": "Weights kept from update",
    "tokens": "Tokens trained on",
    "computed_tokens": "Tokens computed, with prefixes shared",
    "truncated_labels": "Labels lost to the length limit",
    "labels_after_error": "Unused labels after a first error",
    "threshold": "Threshold for flagging a step",
    "temperature": "Calibration temperature",
    "validation": "On the validation traces",
    "layer": "Layer that the probe reads",
    "layers": "Layers to choose from",
    "reference": "Uses a reference model",
    "outcome_auroc": "AUROC on held-out outcomes",
    "with_reference": "With a reference model",
    "without_reference": "Without a reference model",
    "equal_pairs": "Pairs left out as equal",
    "stored_mib": "Hidden states to store, MiB",
    "ranks": "Processes (ranks)",
    "zero": "ZeRO stage",
    "memory_estimate_gib": "Estimated memory, GiB",
    "optimizer": "Optimiser state",
    "each_device": "Peak on each device",
    "all_hosts": "RAM of all hosts together",
    "device_gib": "Memory of a device, GiB",
    "fits": "Fits in memory",
    "advice": "Changes that would fit",
    "longest_example": "Tokens in the longest example",
    "merged_adapter": "LoRA adapter merged",
    # Audits and other files.
    "unscored": "Traces that could not be scored",
    "labels": "Step labels",
    "duplicates": "Traces that repeat an earlier one",
    "conflicts": "Steps labelled both ways",
    "disputed": "Labels that the PRM disputes",
    "written": "Lines written",
    "opinions": "Second opinions",
    "model_version": "PRM version",
    "selected": "Problems selected",
    "left_out": "Problems left out",
    "rows": "Rows written",
    "skipped_rows": "Input rows skipped",
    # The doctor's checks.
    "step_scores": "Step scores",
    "step_logprobs": "Step log-probabilities",
    "paged_attention": "Paged attention",
}

# Apart from the fields, since a name that is not here is the user's own, and must stay as it is.
_METHODS: dict[str, Entry] = {
    # Search.
    "adaptive": ("Adaptive", "follows one solution while the PRM is sure, and tries again where it is not."),
    "best_of_n": ("Best of N", "of N whole solutions, the one that the PRM scores highest."),
    "vote": ("PRM-weighted vote", "of N whole solutions, the answer with the highest sum of rewards."),
    "majority": _FIELDS["majority"],
    "beam": _FIELDS["beam"],
    "dvts": ("DVTS", "diverse verifier tree search, or several small searches that do not compete."),
    "rebase": ("REBASE", "gives more of the N next steps to the partial solutions with higher rewards."),
    # Safety.
    "plain": ("Plain prompt", "the model gets only the request."),
    "zero_shot": ("Zero-shot prompt", "the model is asked to analyse the request first."),
    "alert": ("Alert prompt", "the model is warned of disguised requests."),
    "few_shot": ("Few-shot prompt", "the zero-shot prompt, with worked examples."),
    "sft_plain": ("SFT, answers only", "supervised fine-tuning on answers, without reasoning."),
    "sft": ("SFT with reasoning", "supervised fine-tuning on reasoning and answers."),
    "dpo": ("DPO", "direct preference optimisation, on pairs of a right and a wrong response."),
    "backtrack": ("Backtrack", "fine-tuning to notice a bad step, and to correct course."),
    "recompose": ("Recompose", "fine-tuning on wrong traces, rewritten from their first bad step."),
    "verification": ("Verification", "fine-tuning to critique the model's own answers."),
    "rft": ("RFT", "rejection-sampling fine-tuning, on the model's own right samples alone."),
    "outcome_rl": ("Outcome RL", "reinforcement learning on the judge's verdict."),
    "reward_model_rl": ("Reward-model RL", "reinforcement learning on a model that learned the verdicts."),
    "latent": ("Latent RL", "reinforcement learning on how safe the hidden states look, and on the verdict."),
    "process": ("Process RL", "self-play with a PRM's reward for each step."),
    "recovery": ("Recovery", "process RL, with some samples restarted from reasoning that went wrong."),
    "separate_rewards": ("Separate rewards", "the PRM rewards the reasoning, and the judge the answer."),
}

# Trainings that a report names more fully than their progress bars do.
_TRAININGS: dict[str, Entry] = {
    "Baseline": (
        "Correct samples alone",
        "a baseline that is trained on its own right samples, with no PRM.",
    ),
}

# What follows a count.
_COUNTED = {
    "unscored": "not scored",
    "unread": "with no verdict from the critic",
    "none_right": "with no right candidate",
    "no_preference": "with no worse candidate",
    "wrong_decision": "with the wrong decision",
}

MEANINGS = dict(
    one for table in (_FIELDS, _METHODS, _TRAININGS) for one in table.values() if isinstance(one, tuple)
)


def label(field: str) -> str:
    """A field with no entry reads well as its own words."""
    return _text(_FIELDS.get(field, field.replace("_", " ").capitalize()))


def method_label(name: str) -> str:
    return _text(_METHODS.get(name, name))


def training_label(title: str) -> str:
    return _text(_TRAININGS.get(title, title))


def in_words(counts: Mapping[str, int]) -> str:
    """Such as "3 correct, 1 cut off". Counts of 0 are left out."""
    words = (f"{n:,} {_COUNTED.get(name, name.replace('_', ' '))}" for name, n in counts.items() if n)
    return ", ".join(words) or "none"


def relabelled(sentence: str) -> str:
    """Labels for the JSON names in a safety verdict, a doctor's check, or an earlier release's alarm."""

    def words(found: re.Match[str]) -> str:
        text = label(found[0]) if found[0] in _FIELDS else found[0]
        return text[0].lower() + text[1:] if text[1].islower() else text

    sentence = re.sub(r"(?<= methods, )\w+", lambda found: method_label(found[0]), sentence)
    return re.sub(r"\b\w+_\w+\b", words, sentence)


def _text(entry: Entry) -> str:
    return entry if isinstance(entry, str) else entry[0]
