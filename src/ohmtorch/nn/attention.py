"""Attention whose projections are analog. Products between activations stay digital."""

import math

import torch
from torch import Tensor, nn

from ohmtorch.errors import ArgumentError, ShapeError
from ohmtorch.nn.projections import MultiProjectionModule, ParameterNames

#: The query, key and value projections of a module that has no packed `in_proj_weight`.
_SEPARATE_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


class AnalogMultiheadAttention(MultiProjectionModule, nn.MultiheadAttention):
    """`nn.MultiheadAttention` after conversion.

    A packed input projection is one crossbar, which is read once for each distinct tensor among
    the query, the key and the value.
    """

    def describe_projections(self) -> dict[str, ParameterNames]:
        if self.in_proj_weight is not None:
            return {"in_proj": ParameterNames("in_proj_weight", "in_proj_bias")}
        return {name: ParameterNames(f"{name}_weight", None) for name in _SEPARATE_PROJECTIONS}

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output and the attention weights, as `nn.MultiheadAttention` does."""
        _check_input_shapes(query, key, value)
        if is_causal and attn_mask is None:
            raise ArgumentError("is_causal is only a hint; pass the attn_mask too")
        is_batched = query.dim() == 3
        projected = self._project_inputs(query, key, value)
        query, key, value = (self._to_batch_first(tensor) for tensor in projected)
        mask = self._merge_masks(attn_mask, key_padding_mask, query, key_length=key.shape[1])
        for extra_key, extra_value in self._get_extra_positions(key):
            key = _append_position(key, extra_key)
            value = _append_position(value, extra_value)
            if mask is not None:
                mask = nn.functional.pad(mask, (0, 1))
        query, key, value = (self._split_heads(tensor) for tensor in (query, key, value))

        dropout = self.dropout if self.training else 0.0
        attention_weights = None
        if need_weights:
            scores = (query * self.head_dim**-0.5) @ key.mT
            if mask is not None:
                scores = scores + mask
            attention_weights = nn.functional.dropout(scores.softmax(-1), dropout)
            output = attention_weights @ value
            if average_attn_weights:
                attention_weights = attention_weights.mean(1)
        else:
            output = nn.functional.scaled_dot_product_attention(query, key, value, mask, dropout)

        output = self.out_proj(output.transpose(1, 2).flatten(2))
        if not is_batched:
            return output[0], None if attention_weights is None else attention_weights[0]
        if not self.batch_first:
            output = output.transpose(0, 1).contiguous()
        return output, attention_weights

    def _project_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return the projected query, key and value."""
        self.share_parameters()
        if self.in_proj_weight is not None:
            packed_query = self.apply_projection("in_proj", query)
            packed_key = packed_query if key is query else self.apply_projection("in_proj", key)
            packed_value = packed_key if value is key else self.apply_projection("in_proj", value)
            packed_outputs = (packed_query, packed_key, packed_value)
            return [packed.chunk(3, -1)[index] for index, packed in enumerate(packed_outputs)]
        outputs = [
            self.apply_projection(name, tensor)
            for name, tensor in zip(_SEPARATE_PROJECTIONS, (query, key, value), strict=True)
        ]
        if self.in_proj_bias is None:
            return outputs
        biases = self.in_proj_bias.chunk(3)
        return [
            output + bias.to(output.dtype) for output, bias in zip(outputs, biases, strict=True)
        ]

    def _to_batch_first(self, tensor: Tensor) -> Tensor:
        """Return a view of shape (batch, sequence, embedding)."""
        if tensor.dim() == 2:
            return tensor[None]
        return tensor if self.batch_first else tensor.transpose(0, 1)

    def _split_heads(self, tensor: Tensor) -> Tensor:
        """Return a view of shape (batch, head, sequence, head_dim)."""
        return torch.unflatten(tensor, 2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _get_extra_positions(self, key: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return the (key, value) pairs that `add_bias_kv` and `add_zero_attn` append."""
        positions = []
        if self.bias_k is not None and self.bias_v is not None:
            positions.append((self.bias_k, self.bias_v))
        if self.add_zero_attn:
            zeros = key.new_zeros(1, 1, self.embed_dim)
            positions.append((zeros, zeros))
        return positions

    def _merge_masks(
        self,
        attn_mask: Tensor | None,
        key_padding_mask: Tensor | None,
        query: Tensor,
        key_length: int,
    ) -> Tensor | None:
        """Return one additive mask that broadcasts to (batch, head, query, key), or None."""
        batch_size, query_length, _ = query.shape
        mask = None
        if attn_mask is not None:
            valid_shapes = (
                (query_length, key_length),
                (batch_size * self.num_heads, query_length, key_length),
            )
            if attn_mask.shape not in valid_shapes:
                raise ShapeError(
                    f"expected an attn_mask of shape {valid_shapes[0]} or {valid_shapes[1]}, "
                    f"got {tuple(attn_mask.shape)}"
                )
            if attn_mask.dim() == 3:
                attn_mask = torch.unflatten(attn_mask, 0, (batch_size, self.num_heads))
            mask = _to_additive_mask(attn_mask)
        if key_padding_mask is not None:
            if torch.atleast_2d(key_padding_mask).shape != (batch_size, key_length):
                raise ShapeError(
                    f"expected a key_padding_mask of shape {(batch_size, key_length)}, "
                    f"got {tuple(key_padding_mask.shape)}"
                )
            padding_mask = _to_additive_mask(key_padding_mask.reshape(batch_size, 1, 1, key_length))
            mask = padding_mask if mask is None else mask + padding_mask
        return None if mask is None else mask.to(query.dtype)


def _check_input_shapes(query: Tensor, key: Tensor, value: Tensor) -> None:
    if query.dim() not in (2, 3) or key.dim() != query.dim() or key.shape[:-1] != value.shape[:-1]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
        raise ShapeError(
            "expected a 2-D or 3-D query, key and value, with as many keys as values; "
            f"got shapes {shapes}"
        )


def _to_additive_mask(mask: Tensor) -> Tensor:
    """Convert a boolean mask to -inf where it is True and 0 elsewhere."""
    return mask if mask.is_floating_point() else torch.where(mask, -math.inf, 0.0)


def _append_position(sequences: Tensor, embedding: Tensor) -> Tensor:
    """Append one embedding to each sequence of a batch."""
    expanded = embedding.to(sequences.dtype).expand(len(sequences), 1, -1)
    return torch.cat([sequences, expanded], 1)
