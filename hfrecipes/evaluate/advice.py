"""What to change for the next run, from this run's own evidence."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

from hfrecipes.data.records import counted, listing
from hfrecipes.evaluate.scores import Score, Splits
from hfrecipes.recipe.settings import Settings
from hfrecipes.runs.writing import Json

RISEN, RISEN_FAR = 1.02, 1.5
STILL_FALLING = 0.05
ACCURACY_MOVED = 0.02
FEWEST_ROWS = 5
RARE_ROWS = 20
"""Under this, a label also has too few if the usual one has five times as many."""
CUT_SHARE = 0.1
_LOOP = re.compile(r"(.{4,200}?)\1\1", re.DOTALL)


@dataclass(frozen=True)
class Advice:
    kind: str
    text: str
    settings: Settings = field(default_factory=dict)
    """What the next run changes."""


@dataclass(frozen=True)
class Evidence:
    splits: Splits
    tuned: Score
    log: Sequence[Json]
    steps: int
    best_step: int | None
    forgetting: Json | None

    @property
    def training(self) -> Settings:
        return dict(self.splits.train.recipe.training)

    def curve(self, metric: str) -> dict[int, float]:
        """On the validation rows, by step. The export's score is its last point, if that is of the same rows."""
        key = f"eval_{metric}"
        points = {each["step"]: each[key] for each in self.log if each.get(key) is not None and "replay" not in each}
        if self.splits.validation is self.splits.scored and not self.best_step and metric in self.tuned.metrics:
            points[self.steps] = self.tuned.metrics[metric]
        return {step: points[step] for step in sorted(points) if step}

    def twice_as_long(self) -> Settings:
        """A budget of minutes would cut the longer schedule back."""
        training = {"num_train_epochs": 3} | self.training
        length = "max_steps" if training.get("max_steps", -1) > 0 else "num_train_epochs"
        return {name: 2 * training[name] for name in (length, "minutes") if training.get(name)}


def advise(evidence: Evidence) -> list[Advice]:
    if not evidence.steps:  # Its next step is to label more rows.
        return []
    checks: list[Callable[[Evidence], Advice | None]] = [_forgot, _overfitted, _rare_labels, _cut_off]
    found = [advice for check in checks if (advice := check(evidence))]
    if not {each.kind for each in found} & {"forgetting", "overfitted"} and (longer := _still_improving(evidence)):
        found.append(longer)  # Training for longer would make those two worse.
    return found


def _forgot(run: Evidence) -> Advice | None:
    if not (run.forgetting and run.forgetting["result"] == "worse" and run.splits.train.task.takes_turns):
        return None
    text = "It has forgotten things that its base knew. Add general chats with data.mix=FILE, or train more gently."
    return Advice("forgetting", text, {"learning_rate": float(f"{run.training['learning_rate'] / 4:.2g}")})


def _overfitted(run: Evidence) -> Advice | None:
    if run.best_step:
        return None
    curve, task = run.curve("loss"), run.splits.train.task
    accuracy = list(run.curve("accuracy").values())
    # The loss also rises as a model grows more sure of the same answers, or of one wording among several right ones.
    has_fallen = len(accuracy) > 1 and accuracy[-1] <= max(accuracy) - ACCURACY_MOVED
    is_surer = not has_fallen and (task.evaluator.has_classes or run.tuned.stats())
    if is_surer and not task.writes_text:
        return None
    keep_best: Settings = {"load_best_model_at_end": True}
    keep_best |= {key: "epoch" for key in ("eval_strategy", "save_strategy") if run.training.get(key) == "no"}
    if len(curve) > 1:
        lowest = min(curve, key=curve.__getitem__)
        if curve[max(curve)] <= (RISEN_FAR if is_surer else RISEN) * curve[lowest]:
            return None
        text = "Overfitting: the held-out loss was lowest earlier in the run, and has risen since. Keep the best step."
        return Advice("overfitted", text, keep_best)
    losses = [each["loss"] for each in run.log if each.get("loss") is not None]
    if losses and losses[-1] < run.tuned.metrics["loss"] / 2:
        text = "Overfitting: the training loss is far below the held-out one. Add rows, or keep the best step."
        return Advice("overfitted", text, keep_best)
    return None


def _still_improving(run: Evidence) -> Advice | None:
    if run.best_step not in (None, run.steps):
        return None
    losses = list(run.curve("loss").values())[-2:]
    if len(losses) < 2 and max(each.get("epoch", 0) for each in [{}, *run.log]) <= 1:
        # In a first epoch every row is new, so the training loss is a held-out one.
        logged = [each["loss"] for each in run.log if each.get("loss") is not None]
        quarter = len(logged) // 4
        losses = [fmean(logged[-2 * quarter : -quarter]), fmean(logged[-quarter:])] if quarter > 1 else []
    if len(losses) < 2 or losses[0] - losses[1] < STILL_FALLING * max(1, losses[0]):
        return None
    accuracy = list(run.curve("accuracy").values())[-2:]
    if run.splits.train.task.evaluator.has_labels and len(accuracy) == 2 and accuracy[1] < accuracy[0] + ACCURACY_MOVED:
        return None  # It is only growing more sure of the same answers.
    return Advice("still_improving", "It was still improving when it ended. Train for longer.", run.twice_as_long())


def _rare_labels(run: Evidence) -> Advice | None:
    train = run.splits.train
    if not train.task.evaluator.has_classes or train.recipe.data.streaming:
        return None
    rows = Counter(train.spec.config.id2label[example.label] for example in train)
    enough = max(FEWEST_ROWS, min(RARE_ROWS, median(rows.values()) / 5))
    if not (rare := [label for label, count in reversed(rows.most_common()) if count < enough]):
        return None
    text = f"Too few rows to learn {counted(len(rare), 'label')}: {listing(rare, 5)}. Add rows, or merge labels."
    return Advice("too_few_rows", text)


def _cut_off(run: Evidence) -> Advice | None:
    train, outputs = run.splits.train, run.tuned.outputs
    window, positions = train.task.window, train.spec.positions
    if not train.task.must_stop:
        return None
    if train.stats.truncated > CUT_SHARE * len(train.stats.kept) and window < (positions or 2 * window):
        text = "Many training rows were cut off at the window, so it has not seen how they end. Widen the window."
        return Advice("cut_off", text, {"objective.max_length": min(2 * window, positions or 2 * window)})
    if run.tuned.cut_off <= max(1, CUT_SHARE * len(outputs)):
        return None
    generation = getattr(train.recipe.objective, "generation", {})
    limit = generation.get("max_new_tokens", math.inf)
    # More of a preference loss would not teach it to stop.
    if limit < train.stats.longest_label or train.task.needs_reference:
        text = "Outputs are cut off, since their limit is too short. Raise it."
        needed = max(limit, train.stats.longest_label)
        return Advice("cut_off", text, {"objective.generation.max_new_tokens": 2 * needed})
    loops = sum(bool(_LOOP.search(text[-2000:])) for text in outputs)
    if loops >= run.tuned.cut_off / 2 and "no_repeat_ngram_size" not in generation:
        text = "Outputs do not stop: they repeat themselves until they are cut off. Ban repeats."
        return Advice("no_stop", text, {"objective.generation.no_repeat_ngram_size": 6})
    text = "Outputs do not stop: it has not learned where a text ends. Train for longer."
    return Advice("no_stop", text, run.twice_as_long())
