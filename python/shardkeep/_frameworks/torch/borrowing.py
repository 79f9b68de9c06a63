"""Copies of a model's tensors that take no memory for as long as they equal their originals.

A load fills the model in place, and its load hooks must still get tensors of their own: a hook may
reset a weight before it reads the stored one, or keep that.
"""

import abc
import collections
import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .storages import Intercepting, Operation, dense_in, is_dense, span_of

_CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # From PyTorch 2.12 on.


def _bytes_in(storage: Any) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class _Loan:
    """A second storage over a tensor's memory. Its views follow it when it gets other memory."""

    def __init__(self, original: torch.Tensor) -> None:
        self.span = span_of(original)
        self._source = original.untyped_storage()
        self.storage = self._alias()
        self.is_shared = True

    def _alias(self) -> Any:
        return self._source[self.span.start : self.span.end]

    def separate(self) -> None:
        if self.is_shared:
            self.storage._swap_data_ptr_(self.storage.clone())
            self.is_shared = False

    def rejoin_if_equal(self) -> None:
        alias = self._alias()
        if not self.is_shared and torch.equal(_bytes_in(self.storage), _bytes_in(alias)):
            self.storage._swap_data_ptr_(alias)
            self.is_shared = True

    def end(self) -> None:
        """Gives it memory of its own if anything still refers to it."""
        watched = StorageWeakRef(self.storage)
        del self.storage
        if (kept := _if_kept(watched)) is not None:
            self.storage = kept
            self.separate()
        del self._source


def _are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    forms = ((x.dtype, x.shape, x.stride(), x.is_conj(), x.is_neg()) for x in (first, second))
    return len(set(forms)) == 1


def are_same(first: Any, second: Any) -> bool:
    """Whether both are dense, and have the same bits in the same layout."""
    if not (is_dense(first) and is_dense(second) and _are_alike(first, second)):
        return False
    words = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    if first.device != second.device or first.element_size() not in words or first.is_conj():
        return False
    return torch.equal(*(x.detach().view(words[x.element_size()]) for x in (first, second)))


def _over(storage: Any, offset: int, like: torch.Tensor) -> torch.Tensor:
    made, empty = like.detach(), torch.empty(0, dtype=like.dtype, device=like.device)
    made.data = empty.set_(storage, offset, like.shape, like.stride())
    return made


def _if_kept(watched: StorageWeakRef) -> Any:
    return torch.UntypedStorage._new_with_weak_ptr(watched.cdata)


class _Lender(abc.ABC):
    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}  # By the original's id, so that ties stay.

    def borrow(self, node: Any) -> Any:
        if id(node) not in self._copies:
            self._copies[id(node)] = node, self._copy_of(node)
        return self._copies[id(node)][1]

    def _copy_of(self, node: Any) -> Any:
        if isinstance(node, torch.Tensor) and hasattr(node, "__tensor_flatten__"):
            outer: Any = node.detach()
            keys, details = outer.__tensor_flatten__()
            inner = {key: self.borrow(getattr(outer, key)) for key in keys}
            return outer.__tensor_unflatten__(inner, details, node.shape, node.stride())
        if not is_dense(node):
            return node
        if node.is_conj() or node.is_neg() or not node.numel():
            return node.detach().clone()
        return self._lend(node)

    @abc.abstractmethod
    def _lend(self, node: torch.Tensor) -> torch.Tensor: ...

    @abc.abstractmethod
    def handle(self, operation: Operation) -> Any: ...

    def end(self) -> None:
        self._copies.clear()


class _Loans(_Lender):
    """They work for any memory, also that of a mapped file, and for each tensor by itself."""

    def __init__(self) -> None:
        super().__init__()
        self._by_source: dict[int, list[_Loan]] = collections.defaultdict(list)
        self._by_storage: dict[int, _Loan] = {}

    def _lend(self, node: torch.Tensor) -> torch.Tensor:
        loan = _Loan(node)
        self._by_source[loan.span.storage].append(loan)
        self._by_storage[loan.storage._cdata] = loan
        return _over(loan.storage, 0, node)

    def _changes_nothing(self, target: Any, source: Any) -> bool:
        """Whether a copy is of a loan's bytes onto themselves."""
        if not (is_dense(target) and is_dense(source) and _are_alike(target, source)):
            return False
        is_lent = span_of(source).storage in self._by_storage
        return is_lent and target.device == source.device and target.data_ptr() == source.data_ptr()

    def handle(self, operation: Operation) -> Any:
        is_copy = operation.function is torch.ops.aten.copy_.default
        if is_copy and self._changes_nothing(*operation.args[:2]):
            return operation.args[0]
        moves = torch.Tag.inplace_view in operation.function.tags  # As resize_ does.
        overwritten: list[_Loan] = []
        for span in map(span_of, dense_in(operation.targets())):
            loans = self._by_source.get(span.storage, ())
            overwritten += (loan for loan in loans if moves or span.overlaps(loan.span))
            if span.storage in self._by_storage:
                self._by_storage[span.storage].separate()
        for loan in overwritten:
            loan.separate()
        result = operation.run()
        for loan in overwritten if is_copy else ():
            loan.rejoin_if_equal()
        return result

    def end(self) -> None:
        super().end()
        for loan in self._by_storage.values():
            loan.end()


class _LazyClones(_Lender):
    """PyTorch's own copy-on-write, which is for whole storages of its own allocators.

    Asking for a storage's address counts as a write. The clone is asked first, so that it is the
    one that moves.
    """

    def __init__(self) -> None:
        super().__init__()
        self._clones: dict[int, tuple[Any, torch.Tensor]] = {}  # By the original's storage.

    def _lend(self, node: torch.Tensor) -> torch.Tensor:
        key = span_of(node).storage
        if key not in self._clones:
            try:
                self._clones[key] = node.untyped_storage(), torch._lazy_clone(node.detach())
            except RuntimeError:
                return node.detach().clone()
        return _over(self._clones[key][1].untyped_storage(), int(node.storage_offset()), node)

    def handle(self, operation: Operation) -> Any:
        if operation.function is torch.ops.aten.copy_.default and are_same(*operation.args[:2]):
            return operation.args[0]
        for span in map(span_of, dense_in(operation.targets())):
            if span.storage in self._clones:
                self._clones[span.storage][1].data_ptr()
        return operation.run()

    def end(self) -> None:
        super().end()
        pairs = [(own, StorageWeakRef(x.untyped_storage())) for own, x in self._clones.values()]
        self._clones.clear()
        for original, watched in pairs:
            for storage in (_if_kept(watched), original):
                if storage is not None:
                    _bytes_in(storage).data_ptr()


@contextlib.contextmanager
def borrowed(state_dict: Any, is_lent: Callable[[str], bool]) -> Iterator[Any]:
    """Gives a state_dict with such copies of the chosen entries, and empties it afterwards."""
    loans, given = _Loans() if _CAN_SWAP else _LazyClones(), copy.copy(state_dict)
    try:
        given.update({key: loans.borrow(state_dict[key]) for key in filter(is_lent, state_dict)})
        with Intercepting(loans.handle):
            yield given
    finally:
        given.clear()
        loans.end()
