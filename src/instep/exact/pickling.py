"""Values as bytes, for the other ranks of the job."""

import io
import pickle
from contextlib import suppress
from typing import Any

import torch

unpack = pickle.loads


def pack(value: object) -> bytes:
    _Packer(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch pickles each tensor as a checkpoint of its whole storage, which takes many times as long."""
        if type(value) is torch.Tensor and value.is_cuda:  # or it would arrive on the sender's GPU
            return _on_own_gpu, (value.detach().cpu(),)
        if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided or value.is_quantized:
            return NotImplemented
        if value.is_nested or not value.numel():
            return NotImplemented
        with suppress(TypeError, RuntimeError):  # numpy lacks some dtypes, and takes no tensor with a graph
            return _tensor, (bytearray(value.numpy().tobytes()), value.dtype, tuple(value.shape))
        dense = value.detach().resolve_conj().resolve_neg().contiguous().as_strided([value.numel()], [1])
        return _tensor, (bytearray(dense.view(torch.uint8).numpy()), value.dtype, tuple(value.shape))


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape)


def _on_own_gpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cuda()
