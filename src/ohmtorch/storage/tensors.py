"""Maps any tensor to the dense tensors that safetensors stores, and back."""

from typing import Any

import torch
from torch import Tensor

from ohmtorch.config.serialization import get_torch_constant, get_torch_name
from ohmtorch.errors import CheckpointError

#: All supported versions of safetensors store these. Other dtypes are stored as bytes.
_NATIVE_DTYPES = {
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
}

#: The JSON value that describes a stored tensor: its name, or a dict that refers to its parts.
TensorReference = str | dict[str, object]


def view_bytes(tensor: Tensor) -> Tensor:
    """Return the bytes of a dense tensor as a flat uint8 tensor; a view if it is contiguous."""
    elements = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return elements.as_strided((elements.numel(),), (1,)).view(torch.uint8)


class TensorTable:
    """The dense tensors of one file, by name."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self._references_by_address: dict[tuple[object, ...], TensorReference] = {}

    def add_tensor(self, tensor: Tensor, name: str = "") -> TensorReference:
        """Store a CPU copy and return its reference. Named tensors that are tied share one."""
        if tensor.is_meta:
            raise CheckpointError("a tensor on the meta device has no values")
        if tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn:
            raise CheckpointError("quantized, nested and MKL-DNN tensors cannot be stored")
        if tensor.layout != torch.strided:
            parts = [self._add_dense(part, "") for part in _split_sparse(tensor.detach())]
            layout = get_torch_name(tensor.layout)
            return {"layout": layout, "shape": list(tensor.shape), "parts": parts}
        if not name or not tensor.data_ptr():
            return self._add_dense(tensor, name)
        address = (
            tensor.data_ptr(),
            tensor.device,
            tensor.dtype,
            tensor.shape,
            tensor.stride(),
            tensor.is_conj(),
            tensor.is_neg(),
        )
        if address not in self._references_by_address:
            self._references_by_address[address] = self._add_dense(tensor, name)
        return self._references_by_address[address]

    def _add_dense(self, tensor: Tensor, name: str) -> TensorReference:
        name = name or f"${len(self.tensors)}"
        values = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        if tensor.dtype in _NATIVE_DTYPES:
            self.tensors[name] = values
            return name
        self.tensors[name] = view_bytes(values)
        return {"dtype": get_torch_name(tensor.dtype), "shape": list(tensor.shape), "bytes": name}

    def get_tensor(self, reference: Any) -> Tensor:
        """Return the tensor of a decoded `TensorReference`. It may share memory with `tensors`."""
        match reference:
            case {"dtype": dtype_name, "shape": shape, "bytes": name}:
                dtype = get_torch_constant(dtype_name, torch.dtype)
                tensor = torch.empty(shape, dtype=dtype, device="cpu")
                view_bytes(tensor).copy_(self.tensors[name])
                return tensor
            case {"layout": layout_name, "shape": shape, "parts": references}:
                layout = get_torch_constant(layout_name, torch.layout)
                return _join_sparse(layout, shape, [self.copy_tensor(part) for part in references])
        return self.tensors[reference]

    def copy_tensor(self, reference: Any) -> Tensor:
        """Return a copy of the tensor of a decoded `TensorReference`."""
        return self.get_tensor(reference).clone()


def _split_sparse(tensor: Tensor) -> list[Tensor]:
    if tensor.layout == torch.sparse_coo:
        tensor = tensor.coalesce()
        return [tensor.indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def _join_sparse(layout: torch.layout, shape: list[int], parts: list[Tensor]) -> Tensor:
    """Invert `_split_sparse`. The indices come from a file, so their invariants are checked."""
    if layout == torch.sparse_coo:
        indices, values = parts
        return torch.sparse_coo_tensor(
            indices, values, shape, device="cpu", check_invariants=True, is_coalesced=True
        )
    compressed_indices, indices, values = parts
    return torch.sparse_compressed_tensor(
        compressed_indices,
        indices,
        values,
        shape,
        layout=layout,
        device="cpu",
        check_invariants=True,
    )
