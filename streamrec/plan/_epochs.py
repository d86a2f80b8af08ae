"""The plan of a read that goes through its files many times, or goes on from a merged cursor.

It is a series of legs, each of which is an ordinary plan. An epoch has one leg for each tail that this shard
has inherited (see `_positions`), and then one for the shard's own work.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from streamrec._errors import CursorError
from streamrec._stats import Stats
from streamrec.plan._deal import Dealer, Hand, Pool
from streamrec.plan._listing import ListingPlan, ListingState, division, listing_identity
from streamrec.plan._plan import Plan
from streamrec.plan._positions import DatasetState, EpochPosition, Tail, as_dataset, expected, share_of
from streamrec.plan._shuffled import ShuffledPlan, ShuffleState, shuffle_identity
from streamrec.plan._split import Split


class Leg(NamedTuple):
    plan: ListingPlan | ShuffledPlan
    position: EpochPosition  # At its start.
    rows: int | None = None  # Of a tail: how many to take from the plan's first window.


class EpochsPlan(Plan):
    """It has `legs` in place of `splits`. A step whose place is an `EpochPosition` begins the next leg."""

    start_position: EpochPosition
    stops: set[int]  # The epochs in which old shards stopped.

    async def prepare(self) -> None:
        splits = await self._list_splits()
        if self.options.repeat and not self.is_replayable:
            raise ValueError("repeat needs files: a pipe or an iterable cannot be read again")
        self.identity = listing_identity(splits, self.options) | shuffle_identity(self.options)
        resume = self.resume and as_dataset(self.resume)
        self.begin(splits, resume.checked(DatasetState, self.identity) if resume else DatasetState())

    def begin(self, splits: list[Split], state: DatasetState) -> None:
        self._state = state
        self._past: list[list[EpochPosition]] = []
        start = EpochPosition()
        for generation in state.past:
            self._past.append([expected(position, EpochPosition) or start for position in generation])
            start = EpochPosition(min(position.epoch for position in self._past[-1]))
        self.start_position = start = expected(state.position, EpochPosition) or start
        self.stops = {position.epoch for generation in self._past for position in generation}
        positions = [start, *(position for generation in self._past for position in generation)]
        if not self.has_epoch(latest := max(position.epoch for position in positions)):
            raise CursorError(
                f"the cursor has finished {latest} epochs, so it needs repeat={latest + 1} or more"
            )
        states = [position.state for position in positions if position.state]
        if any(isinstance(each, ShuffleState) != self.options.shuffle for each in states):
            raise CursorError("the cursor is damaged: its kind does not fit its read")
        cuts = [each.cut for each in states if isinstance(each, ShuffleState)]
        if any(cut != cuts[0] for cut in cuts):
            raise CursorError("the shards of the merged cursor did not see the same indexes of the files")
        self._dealer = Dealer(splits, self.options, cuts[0] if cuts else None)

    def has_epoch(self, epoch: int) -> bool:
        return self.options.repeat is True or epoch < (self.options.repeat or 1)

    @property
    def state(self) -> DatasetState:
        return self._state

    def advance(self, progress: Any) -> None:
        position = self._state.position
        if isinstance(progress.place, EpochPosition):
            position = progress.place
        elif isinstance(position, EpochPosition) and isinstance(position.state, ListingState):
            position = position.at(position.state.after(progress))
            self._count_ending(progress)
        else:
            self._state = self._state.moved(progress.split, progress.place)
            return
        self._state = DatasetState(position, self._state.past)

    def legs(self, start: EpochPosition) -> list[Leg]:
        """Blocking. The legs from `start` to the end of its epoch."""
        epoch, inherited, shard = start.epoch, start.inherited, self.options.shard
        pool, tails, hands = self._left_by_the_past(epoch)
        legs = []
        for generation, index, rows in share_of(tails, *shard, inherited):
            old = self._past[generation]
            window = old[index].state
            assert isinstance(window, ShuffleState)
            window = dataclasses.replace(window, taken=rows.start)
            plan = self._plan(hands[generation][index], window, epoch, (index, len(old)), Stats())
            position = EpochPosition(epoch, inherited, tail=(inherited - rows.start, window.rows))
            legs.append(Leg(plan, position, len(rows)))
            inherited += len(rows)
        hand = self._dealer.hand(pool, *shard, epoch)
        digest = _checked_division(hand, shard[1], start)
        plan = self._plan(hand, start.state, epoch, shard, self.stats)
        return [*legs, Leg(plan, EpochPosition(epoch, inherited, plan.state, digest))]

    def _plan(
        self, hand: Hand, state: Any, epoch: int, shard: tuple[int, int], stats: Stats
    ) -> ListingPlan | ShuffledPlan:
        options = dataclasses.replace(self.options, epoch=self.options.epoch + epoch, shard=shard, skip=0)
        if options.shuffle:
            shuffled = ShuffledPlan(self.source, options, stats, None)
            shuffled.begin(hand, state or ShuffleState([ListingState()] * len(hand.tracks), self._dealer.cut))
            return shuffled
        plan = ListingPlan(self.source, options, stats, None)
        plan.begin(hand.forward, state or ListingState())
        return plan

    def _left_by_the_past(self, epoch: int) -> tuple[Pool, list[Tail], dict[int, list[Hand]]]:
        """What earlier generations have left of an epoch, and the hands that they were dealt in it."""
        dealer = self._dealer
        begun = {n: old for n, old in enumerate(self._past) if any(each.epoch >= epoch for each in old)}
        first_shards = next(map(len, begun.values()), self.options.shard[1])
        pool = dealer.pool(self.options.epoch + epoch, first_shards)
        tails: list[Tail] = []
        hands = {}
        for generation, old in begun.items():
            hands[generation] = [dealer.hand(pool, index, len(old), epoch) for index in range(len(old))]
            left: list[Tail] = []
            reached = []
            for index, (position, hand) in enumerate(zip(old, hands[generation], strict=True)):
                if position.epoch > epoch:
                    reached.append([ListingState(len(track)) for track in hand.tracks])
                    continue
                position = position if position.epoch == epoch else EpochPosition()
                _checked_division(hand, len(old), position)
                left += share_of(tails, index, len(old), position.inherited)
                if isinstance(state := position.state, ShuffleState):
                    left += [Tail(generation, index, range(state.taken, state.rows))] if state.taken else []
                    reached.append(list(state.ends if state.taken else state.tracks))
                else:
                    reached.append([state] if state else [ListingState()] * len(hand.tracks))
            pool, tails = dealer.left(pool, hands[generation], reached), left
        return pool, tails, hands


def _checked_division(hand: Hand, shards: int, position: EpochPosition) -> str | None:
    digest = division(hand.forward, shards).get("division")
    if position.state and digest != position.division:
        raise CursorError(
            "the files are no longer divided among the shards as when the cursor was taken: the index of a"
            " compressed file has appeared or gone"
        )
    return digest
