"""Loads a Hugging Face model as the function that was published, with an example call."""

import inspect
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from toolchain.compiler.pytorch.deferred_casts import DeferredCasts
from toolchain.compiler.sources.huggingface import checkpoint, images
from toolchain.compiler.sources.huggingface.examples import example_of
from toolchain.compiler.sources.huggingface.repository import Repository
from toolchain.compiler.sources.huggingface.sentence_embedding import read_pipeline
from toolchain.compiler.sources.huggingface.tokenizer_inputs import load_tokenizer, tokenizer_inputs
from toolchain.compiler.sources.input_specs import Example, InputSpec
from toolchain.errors import BuildError, ToolchainError

# Before 5.3, a config.json could name kernel code on the hub, and have it run (CVE-2026-4372). Before 5.5, one could
# switch `trust_remote_code` on (CVE-2026-5241).
_OLDEST_TRANSFORMERS = "5.5"
_ONE_THREAD = "HF_DEACTIVATE_ASYNC_LOAD"


def load_pretrained(
    name: str, specs: Sequence[InputSpec], dtype: torch.dtype | None, casts: DeferredCasts | None = None
) -> Example:
    """`name` is ORG/NAME[@REVISION] on the hub, or a folder. Code that comes with a model is never run.

    With `casts`, large weights that the checkpoint has in another dtype can be read only through that.
    """
    _require_transformers()
    repository = Repository.parse(name)
    dtype = dtype or torch.float32
    with _loading(repository):
        stored, embedding = read_pipeline(repository, dtype)
        load = checkpoint.load_published if embedding is None else checkpoint.load_encoder
        with _deferring(casts) if casts else nullcontext():
            loaded = load(stored, dtype)
        accepted = inspect.signature(loaded.model.forward).parameters
        preprocessing = images.preprocessing(stored) if "pixel_values" in accepted else {}
        from_tokenizer = tokenizer_inputs(stored) if "input_ids" in accepted else {}
    with casts or nullcontext():
        return example_of(loaded.model, specs, preprocessing, from_tokenizer, embedding, loaded.missing)


def load_generating(name: str, dtype: torch.dtype | None, casts: DeferredCasts | None) -> tuple[Any, Any, Any]:
    """Returns the model, and its tokenizer and its feature extractor for sound. Either of those may be None."""
    _require_transformers()
    import transformers

    repository = Repository.parse(name)
    with _loading(repository):
        with _deferring(casts) if casts else nullcontext():
            loaded = checkpoint.load_published(repository, dtype or torch.float32)
        if loaded.missing:
            raise BuildError(f"{repository} lacks weights, which would be random: {checkpoint.listed(loaded.missing)}")
        hears = loaded.model.main_input_name == "input_features" and repository.find("preprocessor_config.json")
        extractor = hears and transformers.AutoFeatureExtractor.from_pretrained(repository.name, **repository.options)
        return loaded.model, load_tokenizer(repository, "The artifact will take only token ids."), extractor or None


@contextmanager
def _deferring(casts: DeferredCasts) -> Iterator[None]:
    # A mode sees only its own thread, and transformers would convert the weights on others.
    before = os.environ.get(_ONE_THREAD)
    os.environ[_ONE_THREAD] = "1"
    try:
        with casts:
            yield
    finally:
        del os.environ[_ONE_THREAD]
        os.environ.update({} if before is None else {_ONE_THREAD: before})
    casts.is_deferring = False


def _require_transformers() -> None:
    install = f"pip install 'transformers>={_OLDEST_TRANSFORMERS}'"
    try:
        import transformers
        from packaging.version import Version
    except ImportError:
        raise BuildError(f"hf: sources need the transformers package: {install}") from None
    if Version(transformers.__version__) < Version(_OLDEST_TRANSFORMERS):
        raise BuildError(f"transformers {transformers.__version__} can run code that a model names: {install}")


@contextmanager
def _loading(repository: Repository) -> Iterator[None]:
    """Silences transformers, whose progress bars would tear the build's own, and reports its errors as the model's."""
    from transformers.utils import logging

    bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()  # its table of missing weights would contradict what tc does about them
    try:
        yield
    except (ToolchainError, MemoryError):
        raise
    except Exception as error:  # a damaged file can raise anything in the libraries that read it
        reason = str(error).strip()
        if not isinstance(error, OSError | ValueError | ImportError):
            reason = f"one of its files is damaged, or does not fit the others ({type(error).__name__}: {reason})"
        raise BuildError(f"{repository} could not be loaded: {reason}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
