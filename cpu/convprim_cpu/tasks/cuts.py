"""The search for the size of a `Method`'s tasks."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from convprim_conf.problem import Box, ceil_div, even_block, round_up
from convprim_cpu.isa import LINE_BYTES

if TYPE_CHECKING:
    from convprim_cpu.tasks.method import Method

MAX_SEARCH_STEPS = 16
GOOD_BALANCE = 1.025
WORST_BALANCE = 1.25  # unless no cut does better
WORST_SLOWDOWN = 1.25  # that many threads pay for keeping within that balance
LEAST_WIDTH = 24  # of a box that gives up width for a smaller halo
LEAN_LEVELS_WITH_PARTS = 3


class Cut(NamedTuple):
    """One task's share. Backward-weights takes 1 / `parts` of the boxes, and other passes take one."""

    box: Box
    groups: int
    inputs: int  # of a group, like `outputs`
    outputs: int
    parts: int


class Rated(NamedTuple):
    slowdown: float  # against an even share of one thread's work
    cut: Cut
    tasks: int
    imbalance: float
    lateness: float
    size: tuple[int, int, int]  # the largest task's pixels, columns and inputs


class Search(NamedTuple):
    method: "Method"
    threads: int

    def best(self, lean: int) -> Rated:
        """Makes the tasks smaller, where that costs least, for as long as the threads are uneven."""
        method, threads = self
        box_pixels = max(1, method.pixels >> 2 * lean)
        pixels = max(1, method.all_pixels if method.for_weights else min(box_pixels, method.all_pixels))
        columns = max(1, min(method.columns >> lean, method.groups * method.outputs))
        splits_inputs = method.for_weights and method.splits_inputs
        inputs = max(1, min(method.most_inputs >> lean, method.inputs)) if splits_inputs else method.inputs
        splits_pixels = not method.for_weights or lean <= LEAN_LEVELS_WITH_PARTS
        has_many_threads = threads > method.rates.fitted_threads
        found = []
        if threads > 1 and not method.for_weights:
            found = [self._rated(cut) for cut in self._single_rounds(pixels, columns)]
        for _ in range(MAX_SEARCH_STEPS):
            cut = self._cut(pixels, box_pixels, columns, inputs)
            found.append(rated := self._rated(cut))
            columns, inputs = cut.groups * cut.outputs, cut.inputs
            can_shrink = (
                splits_pixels and pixels > 1,
                cut.groups > 1 or columns > method.width,
                splits_inputs and inputs > 8,
            )
            if rated.imbalance + rated.lateness <= GOOD_BALANCE or not any(can_shrink):
                break
            costs = method.once_costs(*rated.size)
            side = min((cost, index) for index, cost in enumerate(costs) if can_shrink[index])[1]
            if side == 0:
                pixels = ceil_div(pixels, 2) if rated.tasks < threads or method.for_weights else pixels * 2 // 3 or 1
            elif side == 1:
                columns = ceil_div(columns, 2)
            else:
                inputs = ceil_div(inputs, 2)
        if has_many_threads:
            most = WORST_SLOWDOWN * min(found).slowdown
            found = [one for one in found if one.slowdown <= most]
        return min(found, key=lambda one: (max(one.imbalance, WORST_BALANCE), one))

    def _single_rounds(self, most_pixels: int, columns: int) -> Iterator[Cut]:
        """For each number of columns, the smallest boxes that give no thread two tasks. Halving would skip them."""
        method, threads = self
        while (blocks := self._blocks(*(cut := self._cut(1, 1, columns, method.inputs))[1:4])) <= threads:
            pixels = max(1, ceil_div(method.all_pixels, threads // blocks))
            while pixels <= most_pixels and method.boxes(self._box(pixels)) * blocks > threads:
                pixels += ceil_div(pixels, 8)
            if pixels > most_pixels:
                return
            yield cut._replace(box=self._box(pixels))
            if cut.groups == 1 and cut.outputs <= method.width:
                return
            columns = ceil_div(min(columns, cut.groups * cut.outputs), 2)

    def _rated(self, cut: Cut) -> Rated:
        method, threads = self
        tasks, imbalance, pixels = self._balance(cut)
        size = pixels, cut.groups * cut.outputs, cut.inputs
        # More tasks let the other threads make up for a late one.
        lateness = (threads > 1) * method.rates.late_thread_tasks[method.for_weights] * threads / max(tasks, 1)
        slowdown = (imbalance + lateness) * (1 + method.overhead(cut.box, *size))
        return Rated(slowdown, cut, tasks, imbalance, lateness, size)

    def _cut(self, pixels: int, box_pixels: int, columns: int, inputs: int) -> Cut:
        method, threads = self
        inputs = even_block(method.inputs, inputs, LINE_BYTES // method.itemsize if inputs > 8 else method.input_unit)
        joins = method.joins_groups and inputs == method.inputs
        groups = even_block(method.groups, columns // method.outputs) if joins else 1
        outputs = min(method.outputs, round_up(even_block(method.outputs, columns), method.width))
        if not method.for_weights:
            return Cut(self._box(pixels), groups, inputs, outputs, 1)
        parts = ceil_div(method.all_pixels, pixels)
        if parts <= 1:
            return Cut(self._box(box_pixels), groups, inputs, outputs, 1)
        blocks = self._blocks(groups, inputs, outputs)
        parts = round_up(parts * blocks, threads) // blocks
        box = self._box(min(box_pixels, ceil_div(method.all_pixels, parts)))
        if (boxes := method.boxes(box)) % parts and boxes < 5 * parts:
            box = self._box(min(box_pixels, ceil_div(method.all_pixels, 5 * parts)))
        return Cut(box, groups, inputs, outputs, min(parts, method.boxes(box)))

    def _box(self, pixels: int) -> Box:
        """Takes whole rows and planes, unless a copy's halo would then be most of it."""
        method = self.method
        wanted, pixels = [1, min(method.size[1], method.unit[1])], max(1, pixels // method.sample_unit)
        if method.copies_patches:
            wanted = [
                min(
                    method.size[i],
                    max(method.unit[i], 2 * min(method.g.reach[i], 2 * method.g.taps[i]) // method.steps[i]),
                )
                for i in (0, 1)
            ]
        sides = [1, 1, 1]
        for axis, outer, least in ((2, wanted[0] * wanted[1], LEAST_WIDTH), (1, wanted[0], wanted[1]), (0, 1, 1)):
            size, unit = method.size[axis], method.unit[axis]
            most = max(pixels // outer, min(pixels, least))
            sides[axis] = min(size, unit * even_block(ceil_div(size, unit), most // unit))
            pixels //= round_up(sides[axis], unit)
        is_whole = method.joins_samples and tuple(sides) == method.size
        samples = method.sample_unit * (
            even_block(ceil_div(method.g.batch, method.sample_unit), pixels) if is_whole else 1
        )
        return min(samples, max(method.g.batch, 1)), sides[0], sides[1], sides[2]

    def _blocks(self, groups: int, inputs: int, outputs: int) -> int:
        method = self.method
        return ceil_div(method.groups, groups) * ceil_div(method.inputs, inputs) * ceil_div(method.outputs, outputs)

    def _balance(self, cut: Cut) -> tuple[int, float, int]:
        """The tasks, the imbalance when each thread takes the next that is left, and the largest task's pixels."""
        method, threads = self
        boxes, blocks = method.boxes(cut.box), self._blocks(*cut[1:4])
        tasks = blocks * (cut.parts if method.for_weights else boxes)
        pixels = max(1, min(method.all_pixels, math.prod(cut.box)))
        if method.for_weights and boxes:
            # A part's boxes are of all sizes, but it may begin and end with large ones.
            count, mean = ceil_div(boxes, cut.parts), method.all_pixels / boxes
            pixels = min(method.all_pixels, count * pixels, int(count * mean + 4 * (pixels - mean)))
        all_work = max(method.all_pixels, 1) * method.groups * method.inputs * method.outputs
        share = pixels * cut.groups * cut.inputs * cut.outputs / all_work
        return tasks, max(1.0, min(ceil_div(tasks, threads) * threads * share, 1 + (threads - 1) * share)), pixels
