"""What all of a depthwise step's tiles share: how they load, and how they multiply."""

from dataclasses import replace

import numpy as np

from vulkite import lang, sizes
from vulkite.graph.node import INT8
from vulkite.kernels.access.tensors import VECTOR, Constant, Index
from vulkite.kernels.access.weights import stored_weights
from vulkite.kernels.common.arithmetic import Arithmetic, Dot
from vulkite.kernels.common.job import Job
from vulkite.lang import Value
from vulkite.sizes import Size


class Layer:
    """For any weights, in fp32 or in integers. A thread takes `lanes` channels."""

    def __init__(self, job: Job, lanes: int) -> None:
        self.job = job
        self.lanes = lanes
        self.x = job.inputs[0]
        self.type = lang.register_type(job.node.dtype)
        self.by_dot_product = job.dtype == "int8" and bool(job.target.device.fast_dot)
        self._pack_weights()

    def _pack_weights(self) -> None:
        if isinstance(weight := self.job.inputs[1], Constant):
            data = stored_weights(weight.data[:, 0], self.job.dtype).transpose(1, 2, 0)
            data = np.pad(data, [(0, 0), (0, 0), (0, -data.shape[2] % VECTOR)])
            self.packed, self.packed_shape = self.job.constants.add(data), data.shape

    def zeros(self) -> list[Value]:
        """One pixel's sums."""
        return [lang.constant(0, self.type)] * self.lanes

    def inputs(self, index: Index) -> list[Value]:
        image, channel, y, x = index
        inside = lang.all_of(*map(lang.within, (y, x), self.x.shape[2:]))
        fill, multiplier = self.job.inputs[2].at(()), self.job.node.shape[1] // self.x.shape[1]
        if multiplier == 1:
            values = self.x.run(index, 1, self.lanes, inside, fill)
        else:
            channels = ((channel + lane) // multiplier for lane in range(self.lanes))
            values = [lang.select(inside, self.x.at([image, c, y, x]), fill) for c in channels]
        return self._operands(values)

    def _operands(self, values: list[Value]) -> list[Value]:
        if self.by_dot_product:
            return [word for word in lang.pack(values, self.x.dtype) for _ in range(4)]
        return values

    def weights(self, channel: Size, ky: Size, kx: Size) -> list[Value]:
        def load() -> list[Value]:
            if isinstance(self.job.inputs[1], Constant):
                position = sizes.ravel([ky, kx, channel], self.packed_shape)
                values = self.packed.read(position, self.lanes)
            else:
                values = self.job.inputs[1].run([channel, 0, ky, kx], 0, self.lanes)
            if self.by_dot_product:  # Alone in its byte, a weight picks its input out of a word.
                words = lang.pack(values, INT8)
                return [word & 0xFF << shift for word in words for shift in (0, 8, 16, 24)]
            return [lang.convert(value, self.type) for value in values]

        return lang.remembered((self, channel, ky, kx), load)

    def multiply_add(self, value: Value, weight: Value, total: Value) -> Value:
        if self.by_dot_product:
            return total + lang.dot_product(value, weight, self.x.dtype == INT8)
        return lang.multiply_add(value, weight, total)

    def results(self, channel: Size, sums: list[Value]) -> list[Value]:
        return sums


class LeanLayer(Layer):
    """For a small GPU. Rows and columns are clamped once each, and every weight load is whole."""

    def __init__(self, job: Job, lanes: int, arithmetic: Arithmetic) -> None:
        self.arithmetic = arithmetic
        super().__init__(job, lanes)
        self.by_dot_product = isinstance(arithmetic, Dot)

    def _pack_weights(self) -> None:
        weight = self.job.inputs[1]
        assert isinstance(weight, Constant)
        data = np.pad(weight.data[:, 0], [(0, -len(weight.data) % self.lanes), (0, 0), (0, 0)])
        scales = self.arithmetic.scales(lambda: np.abs(data, dtype=np.float32).sum((1, 2)))
        self.scales = None if scales is None else self.job.constants.add(scales)
        data = data if scales is None else data / scales[:, None, None]
        data = self.arithmetic.stored(data, self.job.dtype)
        channels, rows, columns = data.shape
        if isinstance(self.arithmetic, Dot):  # Each is alone in its byte, as above.
            shifts = 8 * (np.arange(channels, dtype=np.int32) % 4)
            data = data.view(np.uint8) << shifts[:, None, None]
        # This many of a row's taps share one load.
        self.together = max(lang.VECTOR_BYTES // (self.lanes * data.itemsize), 1)
        data = np.pad(data, [(0, 0), (0, 0), (0, -columns % self.together)])
        data = data.reshape(channels // self.lanes, self.lanes, rows, -1, self.together)
        data = data.transpose(2, 3, 0, 4, 1)
        self.packed = replace(self.job.constants.add(data), clamps=False)
        self.packed_shape = data.shape

    def zeros(self) -> list[Value]:
        return [self.arithmetic.zero()] * (self.lanes // self.arithmetic.sums_in_a_register)

    def inputs(self, index: Index) -> list[Value]:
        image, channel, *pixel = index
        source = [image, self._as_one_term(channel), *pixel]
        values = self.x.run_of_pixel(source, self.lanes, self.job.inputs[2].at(()))
        return self._operands(values)

    def _operands(self, values: list[Value]) -> list[Value]:
        if self.by_dot_product:
            return super()._operands(values)
        return self.arithmetic.side_by_side(values)

    def _as_one_term(self, channel: Size) -> Size:
        """So that the addresses of a row's pixels share their first addition."""
        vectors = sizes.ceil_div(self.x.shape[1], self.lanes)
        number = lang.remembered(
            (self, channel), lambda: lang.as_index(channel // self.lanes, vectors)
        )
        return number * self.lanes

    def weights(self, channel: Size, ky: Size, kx: Size) -> list[Value]:
        vector, tap = sizes.divide(kx, self.together)
        position = sizes.ravel([ky, vector, channel // self.lanes, tap, 0], self.packed_shape)
        values = self.packed.read(position, self.lanes)
        return values if self.by_dot_product else self.arithmetic.side_by_side(values)

    def multiply_add(self, value: Value, weight: Value, total: Value) -> Value:
        return self.arithmetic.multiply_add(value, weight, total)

    def results(self, channel: Size, sums: list[Value]) -> list[Value]:
        sums = self.arithmetic.widened(sums)
        if self.scales is None:
            return sums
        return [*map(lang.scaled, sums, self.scales.read(channel, self.lanes))]
