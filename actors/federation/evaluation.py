"""Evaluates a cloud round's new weights, and earlier ones that they are compared with."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from shoal.actors.replication.messages import BlobRef

from .best_weights import (
    BestCandidate,
    Reevaluation,
    as_reevaluation,
    holders_to_evaluate,
    next_state,
)
from .formats.plan import Split, TrainingPlan
from .formats.rounds import GLOBAL, Checkpoint, CountsBySplit, TrainingState
from .metrics import measure, pooled
from .round_server import RoundServer
from .wire import RoundTask


class RoundEvaluation:
    def __init__(
        self,
        server: RoundServer,
        plan: TrainingPlan,
        state: TrainingState,
        made: Mapping[str, Checkpoint],
        busy_edges: Sequence[str],
        stage: Callable[[BlobRef], Awaitable[None]],
    ) -> None:
        """`stage` copies weights from the store to the spool from which the edges fetch them."""
        self._server, self._plan, self._state, self._made = server, plan, state, made
        self._busy_edges, self._stage = busy_edges, stage
        self._reevaluations: dict[BestCandidate, Reevaluation] = {}
        # Of the new weights: by edge for the personal models, and under `GLOBAL`.
        self._counts_by_split: dict[str, CountsBySplit] = {}
        # The edges and clients that did not evaluate the new weights, with the reasons.
        self.absent: dict[str, str] = {}
        # For each edge with a personal model: the new global weights' accuracy on its images.
        self.global_accuracy: dict[str, dict[Split, float]] = {}

    def counts_by_split(self) -> dict[str, CountsBySplit]:
        """The new weights' counts for the round's record, which needs no counts by client."""
        return {
            model: {split: replace(counts, hits_by_client={}) for split, counts in by_split.items()}
            for model, by_split in self._counts_by_split.items()
        }

    async def run(self) -> TrainingState:
        """Evaluate the splits that are due, and return the training's state after the round."""
        number, intervals = self._made[GLOBAL].round, self._plan.evaluation.cloud
        due = intervals.due(number, is_last=number == self._plan.hyperparameters.rounds)
        state = await self._evaluate(due)
        if state.ending:
            rest = (split for split in intervals.due(number, is_last=True) if split not in due)
            state = await self._evaluate(tuple(rest))
        return self._with_test_absences(state)

    def _with_test_absences(self, state: TrainingState) -> TrainingState:
        """Note whether the test evaluation lacked a client that the best weights were scored at."""
        gone = []
        for model, counts in self._counts_by_split.items():
            best = state.best.get(model, {}).get("test")
            if "test" in counts and best and best.best_score:
                gone.append(best.best_score.hits_by_client.keys() - counts["test"].hits_by_client)
        return replace(state, lacks_test_clients=any(gone)) if gone else state

    async def _evaluate(self, splits: tuple[Split, ...]) -> TrainingState:
        if splits:
            wanted = {model: [checkpoint.weights] for model, checkpoint in self._made.items()}
            if self._plan.has_head_per_edge:
                del wanted[GLOBAL]
            found, absent = await self._ask_edges(wanted, splits)
            self.absent = absent | self.absent
            for (model, _), counts_by_split in found.items():
                self._counts_by_split[model] = (
                    self._counts_by_split.get(model, {}) | counts_by_split
                )
        holders = list(holders_to_evaluate(self._state, self._plan, self._counts_by_split))
        for split in splits:
            await self._hold_reevaluations([holder for holder in holders if holder.split == split])
        return next_state(
            self._state, self._plan, self._made, self._counts_by_split, self._reevaluations
        )

    async def _hold_reevaluations(self, holders: list[BestCandidate]) -> None:
        """Evaluate one split's holders again, with the challengers too if clients changed."""
        for weights in dict.fromkeys(holder.weights for holder in holders):
            await self._stage(weights)
        for with_challengers in (False, True):
            if holders:
                await self._try_reevaluations(holders, with_challengers)
            holders = [holder for holder in holders if holder not in self._reevaluations]

    async def _try_reevaluations(
        self, holders: list[BestCandidate], with_challengers: bool
    ) -> None:
        split = holders[0].split
        wanted: dict[str, list[BlobRef]] = {}
        for holder in holders:
            wanted.setdefault(holder.model, []).append(holder.weights)
            if with_challengers:
                wanted[holder.model].append(self._made[holder.model].weights)
        found, _ = await self._ask_edges(wanted, (split,))
        for holder in holders:
            model = holder.model
            challenger = found.get((model, self._made[model].weights), self._counts_by_split[model])
            again = found.get((model, holder.weights), {})
            reevaluation = as_reevaluation(again.get(split), challenger.get(split))
            if reevaluation:
                self._reevaluations[holder] = reevaluation

    async def _ask_edges(
        self, wanted: Mapping[str, Iterable[BlobRef]], splits: tuple[Split, ...]
    ) -> tuple[dict[tuple[str, BlobRef], CountsBySplit], dict[str, str]]:
        """Evaluate global weights at every edge, and a personal model's at its own edge alone.

        Returns the counts by model and weights, and who was absent.
        """
        subjects = {
            edge: [
                (model, weights)
                for model in (GLOBAL, edge)
                for weights in dict.fromkeys(wanted.get(model, ()))
            ]
            for edge in self._server.present()
            if edge not in self._busy_edges
        }
        number, backbone = self._made[GLOBAL].round, self._plan.backbone
        task = RoundTask("evaluate", None, number, backbone=backbone, splits=splits)
        tasks = {
            edge: replace(
                task,
                definition=self._state.definition_for(edge),
                weights=tuple(weights for _, weights in own),
            )
            for edge, own in subjects.items()
            if own
        }
        round_state = await self._server.gather(tasks, self._plan.timeouts.cloud_round_s)
        absent = {edge: f"{why}, in the evaluation" for edge, why in round_state.absent.items()}
        parts: dict[tuple[str, BlobRef], list[CountsBySplit]] = {}
        for edge, answer in round_state.answers.items():
            absent |= {f"{edge}/{client}": why for client, why in answer.absent.items()}
            for subject, counts_by_split in zip(
                subjects[edge], answer.counts_by_split, strict=False
            ):
                parts.setdefault(subject, []).append(_with_edge_name(edge, counts_by_split))
                if edge in self._made and subject == (GLOBAL, self._made[GLOBAL].weights):
                    own = self.global_accuracy.setdefault(edge, {})
                    for split, counts in counts_by_split.items():
                        own.setdefault(split, measure(counts, "accuracy"))
        return {subject: pooled(own) for subject, own in parts.items()}, absent


def _with_edge_name(edge: str, counts_by_split: CountsBySplit) -> CountsBySplit:
    """Prefix each client's name with its edge's, since two edges may use the same names."""
    return {
        split: replace(
            counts,
            hits_by_client={f"{edge}/{name}": hits for name, hits in counts.hits_by_client.items()},
        )
        for split, counts in counts_by_split.items()
    }
