"""Saving a module as a torch.export program, once it is shown to do what the module does."""

import io
import logging
import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr

import torch
from torch import Tensor, fx, nn

from arena.errors import InputError, explain
from arena.seeding import stream

# Tracing treats batches of one apart, so it is given more, and the result is tried on others.
_TRACED, _TRIED = 4, (1, 7)


@contextmanager
def _quietly() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def program(module: nn.Module, inputs: Callable[[int], Tensor]) -> bytes:
    """`inputs` makes a batch of a given size. The file keeps one, so they must not be private."""
    failures = []
    # The strict tracer knows less Python, but only it can follow len(z).
    for strict in (False, True):
        try:
            with _quietly(), torch.no_grad():
                shapes = ({0: torch.export.Dim.DYNAMIC},)
                example = (inputs(_TRACED).contiguous(),)
                traced = torch.export.export(module, example, dynamic_shapes=shapes, strict=strict)
                _make_portable(traced)
                _require_same(module, traced.module(), inputs)
                torch.export.save(traced, buffer := io.BytesIO())
            return buffer.getvalue()
        except Exception as error:
            failures.append(str(error) if isinstance(error, InputError) else explain(error))
    raise InputError(f"torch.export cannot follow it: {failures[0].splitlines()[0][:300]}")


def _make_portable(traced: torch.export.ExportedProgram) -> None:
    """Take out what ties the program to this machine: its file paths, and the traced device."""
    constants = traced.graph_signature.inputs_to_lifted_tensor_constants
    for module in traced.graph_module.modules():
        if not isinstance(module, fx.GraphModule):
            continue
        for node in list(module.graph.nodes):
            node.meta.pop("stack_trace", None)
            arguments = (*node.args, *node.kwargs.values())
            if node.target is torch.ops.aten._assert_tensor_metadata.default:
                module.graph.erase_node(node)  # Every cast adds one.
            elif (
                node.name in constants  # `Module.to` moves only parameters and buffers.
                or any(isinstance(argument, torch.device) for argument in arguments)
                or node.target is operator.getitem  # An inner graph may have no input to follow.
            ):
                _move_to_input(node)
        module.recompile()


def _move_to_input(node: fx.Node) -> None:
    """Have the node's users get its tensor on the device of the graph's input."""
    graph, aten, value = node.graph, torch.ops.aten, node.meta.get("val")
    given = graph.find_nodes(op="placeholder")
    tensors = [one for one in given if isinstance(one.meta.get("val"), Tensor)]
    if not tensors or not isinstance(value, Tensor):
        return
    with graph.inserting_before((given[-1] if node in given else node).next):
        like = graph.call_function(
            aten.new_empty.default, (tensors[-1], []), {"dtype": value.dtype}
        )
        moved = graph.call_function(aten.type_as.default, (node, like))
    like.meta["val"], moved.meta["val"] = value.new_empty(()), value
    node.replace_all_uses_with(moved, lambda user: user not in (like, moved))


def _require_same(module: nn.Module, traced: nn.Module, inputs: Callable[[int], Tensor]) -> None:
    for count in _TRIED:
        x, outputs = inputs(count), []
        for version in (module, traced):
            with stream("export", count):
                outputs.append(version(x.clone()).float())
        if not torch.allclose(outputs[0], outputs[1], 1e-3, 1e-3 * float(outputs[0].abs().max())):
            raise InputError(
                "the exported model would answer differently, as it does when noise comes from "
                "numpy or random, which would be frozen. Draw it with torch"
            )
