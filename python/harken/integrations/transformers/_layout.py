"""What a model hands from layer to layer in place of a mask tensor: a mask, as the arguments of harken's calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from harken import Unsupported
from harken.integrations.transformers import _calls
from harken.integrations.transformers._sight import Sight


class Packing(NamedTuple):
    """The sequences of a batch whose rows are laid end to end, with the padded keys moved behind them all."""

    starts_q: Tensor
    starts_k: Tensor
    longest_q: int
    longest_k: int
    keys: Tensor | None = None  # [2, tokens]: the row and the column that each is taken from. None if none moves.
    ranges: Tensor | None = None


class Span(NamedTuple):
    """Each row is one sequence, whose keys are read where they lie."""

    first: Tensor
    end: Tensor
    ranges: Tensor | None = None


def _on_tensor(name: str) -> Callable[..., Any]:
    return lambda layout, *others: getattr(layout.tensor(name), name)(*others)


@dataclass(frozen=True, eq=False)
class Layout:
    """A model that computes with it, as DeepSeek-V4 does, gets SDPA's tensor if it runs on SDPA, and else eager's."""

    sight: Sight
    form: Packing | Span | None = None  # None if the window says all, or if there is a tensor.
    has_holes: bool = False  # Whether a row may have padding between real keys.
    is_left_padded: bool = False
    has_dropped_keys: bool = False
    float_type: torch.dtype = torch.float32
    is_boolean: bool = False
    empty: Tensor | None = None  # [B, Sq, 1]: the queries that see no key.
    opened: "Layout | None" = None  # If those are whole rows of the batch: the layout in which they see all their keys.
    first_sample: Tensor | None = None  # [B, 1, 2]: if rows are packed, the keys that those queries average.
    # If the mask was made ahead of the call: from a layer's positions, the layout that the call needs, if it differs.
    split: Callable[[object], "Layout | None"] | None = None

    ndim: ClassVar[int] = 4  # By this transformers tells a finished mask from a padding mask.

    @property
    def shape(self) -> tuple[int, int, int, int]:
        batch, queries, keys = self.sight.extent
        return batch, 1, queries, keys

    @property
    def dtype(self) -> torch.dtype:
        return torch.bool if self.is_boolean else self.float_type

    @property
    def device(self) -> torch.device:
        return self.sight.place.device

    def hides_nothing(self) -> bool:
        sight = self.sight
        is_wide = all(side < 0 or side >= max(sight.extent[1:]) - 1 for side in sight.window)
        return is_wide and all(x is None for x in (sight.bounds, sight.opens, sight.real_k, sight.mask))

    def tensor(self, use: str = "", rows: slice | None = None) -> Tensor:
        """For the function named `use`. What is added to scores has to be additive, whatever the model."""
        samples = None if self.split is None else self.split(_calls.own_positions())
        visible = (self if samples is None else samples).sight.visible(rows)
        if self.is_boolean and use.strip("_") not in ("add", "radd", "iadd"):
            return visible
        zero = torch.zeros((), dtype=self.float_type, device=self.device)
        return zero.where(visible, torch.finfo(self.float_type).min)

    def to(self, *targets: Any, **options: Any) -> "Layout | Tensor":
        """accelerate moves each layer's arguments. A layer fetches what it needs of a layout by itself."""
        converts = any(isinstance(x, torch.dtype | Tensor) for x in (*targets, *options.values()))
        return self.tensor().to(*targets, **options) if converts else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return self.__setitem__ if name.endswith("_") else getattr(self.tensor(name), name)

    def __setitem__(self, *_: object, **__: object) -> NoReturn:
        raise Unsupported('this model changes its attention mask in place; use attn_implementation="eager"')

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, tuple) and len(index) == 4 and all(isinstance(x, slice) for x in index):
            return self.tensor(rows=index[2])[index[0], index[1], :, index[3]]  # Gemma 4 keeps only the last queries.
        return self.tensor()[index]

    __neg__, __eq__, __ne__ = map(_on_tensor, ("__neg__", "__eq__", "__ne__"))
    __lt__, __le__, __gt__, __ge__ = map(_on_tensor, ("__lt__", "__le__", "__gt__", "__ge__"))
    __add__, __sub__, __mul__, __truediv__ = map(_on_tensor, ("__add__", "__sub__", "__mul__", "__truediv__"))
    __radd__, __rsub__, __rmul__ = map(_on_tensor, ("__radd__", "__rsub__", "__rmul__"))
    __invert__, __and__, __or__ = map(_on_tensor, ("__invert__", "__and__", "__or__"))
    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, function: Any, _types: object, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Layout, lambda x: x.tensor(function.__name__), (args, kwargs or {}))
        return function(*args, **kwargs)
