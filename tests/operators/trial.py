"""Tries one operator in one dtype: export, build, run, and compare with eager."""

import gc
import logging
import tempfile
import warnings
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import toolchain
from tests.frontend.reference import Evaluated
from tests.operators import judge
from tests.operators.samples import (
    GradientSample,
    Program,
    chosen_samples,
    divides_by_zero_unnoticed,
    failing_samples,
    fails_at_run_time,
    names_for,
    operators,
)
from toolchain.compiler.export.export import export_program
from toolchain.compiler.frontend.importer import import_program


class Fault(Exception):
    """(status, detail)"""


def prepare_process():
    """A failed export logs its whole graph, and thousands are expected to fail."""
    gc.freeze()  # or every collection would walk all of the operator table
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)


def list_operators(dtype, device):
    return names_for(getattr(torch, dtype), device)


def _export(samples, dynamic):
    inputs = [sample.tensors() for sample in samples]
    shapes = [[[torch.export.Dim.AUTO] * x.dim() for x in tensors] for tensors in inputs]
    return export_program((Program(samples), (inputs,)), (shapes,) if dynamic else None)


def _run(exported, samples, device, reference):
    """The flat results, and each sample's inputs after the call."""
    inputs = [sample.tensors() for sample in samples]
    if reference:
        return Evaluated(exported)(inputs), inputs
    with tempfile.TemporaryDirectory() as folder:
        model = toolchain.load(toolchain.build(exported, Path(folder, "m.tc"), device=device), threads=1)
        try:
            results = pytree.tree_leaves(model(inputs))
        finally:
            model.close()
    return results, inputs


def _compare(samples, results, inputs):
    layouts = []
    for sample, ours in zip(samples, inputs):
        theirs = sample.tensors()
        want = sample(theirs)
        got, results = results[: len(want)], results[len(want) :]
        if problem := judge.difference(sample, got, want):
            raise Fault("wrong", f"{sample}: {problem}")
        if (problem := judge.input_difference(ours, theirs)) and not judge.draws_random_numbers(sample):
            raise Fault("wrong", f"{sample}: {problem}")
        if problem := judge.stride_difference(got, want):
            layouts.append(f"{sample}: {problem}")
    if results:
        raise Fault("wrong", f"{len(results)} results too many")
    if layouts:
        raise Fault("strides", layouts[0])


def _must_raise(sample, device, reference):
    try:
        _run(_export([sample], False), [sample], device, reference)
    except (toolchain.BuildError, toolchain.RunError):
        return
    raise Fault("wrong", f"{sample}: eager raises, and the compiled model does not")


def _runs_in_eager(sample, program=None):
    try:
        (program or sample)(sample.tensors())
    except Exception:
        return False
    return True


def _sorted_out(samples, dynamic):
    """The samples that tc accepts, and its reasons for refusing others.

    A sample is in neither if it does not export, or if PyTorch itself cannot run the exported program.
    """
    accepted, refusals = [], []
    for sample in samples:
        try:
            exported = _export([sample], dynamic)
            import_program(exported)
            if _runs_in_eager(sample, lambda tensors, exported=exported: exported.module()([tensors])):
                accepted.append(sample)
        except toolchain.UnsupportedError as error:
            reason = next((line for line in str(error).splitlines()[1:2]), str(error))
            refusals.append(reason.strip())
        except toolchain.BuildError:
            pass
    return accepted, refusals


def _try(op, dtype, device, count, seed, reference, dynamic, gradients):
    chosen = chosen_samples(op, dtype, device, count, seed)
    if gradients:
        chosen = [GradientSample(**vars(sample)) for sample in chosen if op.supports_autograd]
    samples = [sample for sample in chosen if _runs_in_eager(sample) and not divides_by_zero_unnoticed(sample)]
    if device == "cpu" and not gradients:  # on CUDA, eager's own failed assertion would end the process
        failing = [sample for sample in chosen if sample not in samples and fails_at_run_time(sample)]
        for sample in [*failing[:1], *(failing_samples(op, device)[:3] if dtype is torch.float32 else ())]:
            _must_raise(sample, device, reference)
    refusals = []
    try:
        outcome = samples and _run(_export(samples, dynamic), samples, device, reference)
    except (toolchain.BuildError, toolchain.RunError):
        samples, refusals = _sorted_out(samples, dynamic)
        outcome = samples and _run(_export(samples, dynamic), samples, device, reference)
    if samples:
        _compare(samples, *outcome)
    status = "refused" if refusals else "passed" if samples else "unexportable"
    return {"status": status, "samples": len(samples), "detail": refusals[0] if refusals else ""}


def try_operator(name, dtype, device="cpu", count=6, seed=0, reference=False, dynamic=False, gradients=False):
    """An operator passes if every sample that exports is right. If some are refused, the others are still checked."""
    try:
        with torch.no_grad():
            return _try(operators()[name], getattr(torch, dtype), device, count, seed, reference, dynamic, gradients)
    except Fault as fault:
        return {"status": fault.args[0], "samples": 0, "detail": fault.args[1]}
    except Exception as error:
        trace = error.__traceback__
        while trace.tb_next:
            trace = trace.tb_next
        place = f"{Path(trace.tb_frame.f_code.co_filename).name}:{trace.tb_lineno}"
        return {"status": "error", "samples": 0, "detail": f"{type(error).__name__} at {place}: {error}"[:600]}
