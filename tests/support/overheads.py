"""Spares every test some costs that have nothing to do with the pack."""

import functools
import gc

import pytest
import transformers


def _on_a_roomy_stack(call):
    """CPython keeps frames in chunks of 16 KB, and maps and unmaps one whenever a call crosses a chunk's end. Dynamo's
    recursion does so thousands of times a second. A huge frame gets a huge chunk, and later frames fit in the rest."""
    return call()


_on_a_roomy_stack.__code__ = _on_a_roomy_stack.__code__.replace(co_stacksize=2**17)


def pytest_itemcollected(item):
    item.runtest = functools.partial(_on_a_roomy_stack, item.runtest)


@pytest.fixture(scope="module", autouse=True)
def survivors_set_aside():
    """Each full collection would walk all of torch and ComfyUI, and the host asks for one after many a test."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def guards_not_timed():
    """After each trace Dynamo flushes the CPU's caches to time its guards, for a figure that it only logs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0, raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def tokenizers_read_once():
    """The host reads its own vocabulary files for each text encoder, which takes longer than building a tiny one."""

    @functools.cache
    def read(kind, path, **options):
        tokenizer = from_pretrained(kind, path, **options)
        tokenizer.get_vocab = functools.cache(tokenizer.get_vocab)
        return tokenizer

    from_pretrained = transformers.PreTrainedTokenizerBase.from_pretrained.__func__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.PreTrainedTokenizerBase, "from_pretrained", classmethod(read))
        yield
