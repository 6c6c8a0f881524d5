"""A model's vision projector, run by llama.cpp's mtmd. It turns an image into rows that stand where tokens would."""

import ctypes
import functools
import hashlib
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from localspec.backend import devices, pixels
from localspec.backend.model import Weights
from localspec.backend.native import llama, logged_errors, reinstall_command
from localspec.backend.opening import open_session
from localspec.contracts.images import ImageBlock
from localspec.errors import InvalidInputError, ModelError, PassError
from localspec.kernels.library import Session
from localspec.system.interrupts import interrupts_deferred

_REMEMBERED_LAYOUTS = 256
_LARGE_SIDE = 2048
# Another shape of image may round up to more rows than a large square does.
_WHOLE_BLOCK_MARGIN = 1.25

Part = Sequence[int] | ImageBlock


@functools.cache
def _mtmd() -> Any:
    try:
        from llama_cpp import mtmd_cpp
    except (ImportError, OSError, RuntimeError) as error:
        raise ModelError(
            f"This llama.cpp was built without images. Reinstall it with: {reinstall_command()}"
        ) from error
    mtmd_cpp.mtmd_helper_log_set(*_logging())
    return mtmd_cpp


def _logging() -> tuple[Any, Any]:
    """llama.cpp's own callback and its argument."""
    callback = llama.llama_log_callback()
    argument = ctypes.c_void_p()
    llama.llama_log_get(ctypes.byref(callback), ctypes.byref(argument))
    return callback, argument


class _Chunks:
    """An image as mtmd has cut and scaled it, which takes megabytes for each block."""

    def __init__(self, projector: int, image: PIL.Image.Image) -> None:
        mtmd = _mtmd()
        handle = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, handle)
        rgb = (ctypes.c_uint8 * (3 * image.width * image.height)).from_buffer_copy(image.tobytes())
        bitmap = mtmd.mtmd_bitmap_init(image.width, image.height, rgb)
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        try:
            status = mtmd.mtmd_tokenize(projector, handle, ctypes.byref(text), (ctypes.c_void_p * 1)(bitmap), 1)
        finally:
            mtmd.mtmd_bitmap_free(bitmap)
        if status:
            size = f"{image.width} by {image.height} pixels"
            raise InvalidInputError(f"The projector cannot take an image of {size} ({logged_errors()}). Resize it.")
        self.each = [mtmd.mtmd_input_chunks_get(handle, at) for at in range(mtmd.mtmd_input_chunks_size(handle))]


class Projector:
    """`parts` may be called from any thread, and the rest from the one that runs the model."""

    def __init__(self, path: Path, weights: Weights, threads: devices.ThreadPool) -> None:
        self.path = path
        self._mtmd = _mtmd()
        self._width: int = llama.llama_model_n_embd_inp(weights.handle)
        self._layouts: OrderedDict[bytes, list[Part]] = OrderedDict()
        self._laying_out = threading.Lock()
        self._chunks: tuple[bytes, _Chunks] | None = None  # of the image being read
        self._rows: tuple[range, NDArray[np.float32]] | None = None  # of the block being read
        self._session: Session | None = None
        self._handle = self._open(weights, threads)
        try:
            self.is_causal = not self._mtmd.mtmd_decode_use_non_causal(self._handle, None)
            self._uses_mrope = bool(self._mtmd.mtmd_decode_use_mrope(self._handle))
            self.max_cells_in_one_pass = 0 if self.is_causal else self._largest_block()
        except BaseException:
            self.close()
            raise

    def _open(self, weights: Weights, threads: devices.ThreadPool) -> int:
        """On the last of the model's own GPUs if there is room, or else on the CPU."""
        params = self._mtmd.mtmd_context_params_default()
        params.n_threads = threads.size
        params.print_timings = False
        gpus = [device for device, _ in weights.placement.offload if not device.is_remote]
        self._session = (
            None if weights.placement.offload else open_session(weights.placement, threads, are_mapped=False)
        )
        if self._session:
            params.cb_eval = ctypes.cast(self._session.library.visit, llama.ggml_backend_sched_eval_callback)
            params.cb_eval_user_data = self._session.handle
        for gpu in *gpus[-1:], None:
            params.use_gpu = gpu is not None
            params.device = gpu.handle if gpu else None
            logged_errors()
            with interrupts_deferred():
                handle: int | None = self._mtmd.mtmd_init_from_file(os.fsencode(self.path), weights.handle, params)
            if handle:
                return handle
        if self._session:
            self._session.close()
        raise ModelError(
            f"{self.path} cannot serve {weights.path.name} ({logged_errors()}). Give --mmproj this model's own."
        )

    def _largest_block(self) -> int:
        chunks = _Chunks(self._handle, PIL.Image.new("RGB", (_LARGE_SIDE, _LARGE_SIDE)))
        return int(_WHOLE_BLOCK_MARGIN * max(map(self._mtmd.mtmd_input_chunk_get_n_tokens, chunks.each)))

    def parts(self, data: bytes) -> list[Part]:
        """A client sends every image of a conversation again on each turn, so their layouts are remembered."""
        digest = hashlib.sha256(data).digest()
        with self._laying_out:  # which also bounds the memory that decoding takes
            layout = self._layouts.pop(digest, None) or self._layout(data, digest)
            self._layouts[digest] = layout
            if len(self._layouts) > _REMEMBERED_LAYOUTS:
                self._layouts.popitem(last=False)
        return [replace(part, data=data) if isinstance(part, ImageBlock) else part for part in layout]

    def _layout(self, data: bytes, digest: bytes) -> list[Part]:
        mtmd = self._mtmd
        chunks = _Chunks(self._handle, pixels.decoded(data))
        next_id = -(int.from_bytes(digest[:16], "big") + 1 << 32)
        parts: list[Part] = []
        for index, chunk in enumerate(chunks.each):
            count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                parts.append(mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(ctypes.c_size_t()))[:count])
                continue
            if not self.is_causal and count > self.max_cells_in_one_pass:
                raise InvalidInputError(
                    f"An image takes {count:,} tokens, and the limit is {self.max_cells_in_one_pass:,}. Shrink it."
                )
            positions = mtmd.mtmd_input_chunk_get_n_pos(chunk)
            parts.append(ImageBlock(b"", index, range(next_id, next_id + count), positions, not self.is_causal))
            next_id += count
        return parts

    def rows(self, block: ImageBlock) -> NDArray[np.float32]:
        """One for each of its cells. The first call for a block runs the vision model."""
        if not self._rows or self._rows[0] != block.cells:
            logged_errors()
            status = self._mtmd.mtmd_encode_chunk(self._handle, self._chunk(block))
            failure = self._session.take_failure() if self._session else ""
            if status or failure:
                raise PassError(f"{self.path} failed on an image ({failure or logged_errors()}). Try a smaller one.")
            address = self._mtmd.mtmd_get_output_embd(self._handle)
            self._rows = block.cells, np.ctypeslib.as_array(address, (len(block.cells), self._width)).copy()
        return self._rows[1]

    def positions(self, block: ImageBlock, first: int) -> NDArray[np.int32]:
        """A column for each cell, with four rows under M-RoPE and one otherwise."""
        count = len(block.cells)
        if not self._uses_mrope:
            return np.arange(first, first + count, dtype=np.int32)[None]
        found = (self._mtmd.mtmd_decoder_pos * count)()
        tokens = self._mtmd.mtmd_input_chunk_get_tokens_image(self._chunk(block))
        self._mtmd.mtmd_helper_image_get_decoder_pos(tokens, first, found)
        return np.array([(at.t, at.y, at.x, at.z) for at in found], np.int32).T

    def _chunk(self, block: ImageBlock) -> int:
        if not self._chunks or self._chunks[0] != block.data:
            self._chunks = block.data, _Chunks(self._handle, pixels.decoded(block.data))
        chunk: int = self._chunks[1].each[block.index]
        return chunk

    def close(self) -> None:
        self._chunks = None
        if self._handle:
            self._mtmd.mtmd_free(self._handle)
        if self._session:
            self._session.close()
        self._handle = 0
        self._session = None
