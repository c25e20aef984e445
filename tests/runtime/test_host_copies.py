"""The order of the stream code's waits and frees, on stand-in streams.

A stand-in runs each copy as late as it may: when the computation waits for it. This shows that the
code asks for the right order, and not that a device keeps to it; test_gpu.py is for that.
"""

import gc
from collections import deque

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from shardwise.runtime import apply_features
from shardwise.runtime.features import host_copies
from shardwise.runtime.features.host_copies import HostCopies
from tests.runtime.blocks import Stack, assert_same, offload, states, wrappers
from tests.runtime.tiny import gradients


class LateStream:
    """Plays both the side stream and the computing one. An event is a count of copies."""

    def __init__(self):
        self.queue, self.done, self.faults = deque(), 0, []
        self._current = self._caught_up = False

    def __enter__(self):
        self._current = True

    def __exit__(self, *_):
        self._current = False

    def wait_stream(self, _):
        self._caught_up = True

    def record_event(self):
        return self.done + len(self.queue)

    def wait_event(self, event):
        while self.done < event:
            self.queue.popleft()()
            self.done += 1

    def allocate(self, tensor, *, device, pin_memory):
        if self._current:
            self.faults.append("allocated on the side stream")
        self._caught_up = False  # queued work may still use this memory
        empty = torch.full_like(tensor, torch.nan)
        empty.pinned = pin_memory
        return empty

    def copy(self, target, source):
        if not (self._current and self._caught_up):
            self.faults.append("copied out of order")
        outwards = target.pinned
        # PyTorch keeps pinned memory until its copies end, but nothing keeps device memory.
        host, device = (target, source) if outwards else (source, target)
        memory = StorageWeakRef(device.untyped_storage())
        layout = (device.storage_offset(), device.shape, device.stride())

        def run():
            if memory.expired():
                self.faults.append("freed before its copy ended")
                return
            tensor = torch.empty(0).set_(torch.UntypedStorage._new_with_weak_ptr(memory.cdata), *layout)
            host.copy_(tensor) if outwards else tensor.copy_(host)

        self.queue.append(run)


@pytest.fixture
def stream(monkeypatch):
    stream, copy, empty_like = LateStream(), torch.Tensor.copy_, torch.empty_like

    def late_copy(target, source, non_blocking=False):
        return stream.copy(target, source) if non_blocking else copy(target, source)

    def allocate(tensor, **options):
        return (stream.allocate if "pin_memory" in options else empty_like)(tensor, **options)

    monkeypatch.setattr(host_copies, "_has_streams", lambda _: True)
    monkeypatch.setattr(torch, "Stream", lambda _: stream)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch, "empty_like", allocate)
    monkeypatch.setattr(torch.Tensor, "copy_", late_copy)
    yield stream
    gc.collect()
    stream.wait_event(stream.record_event())
    assert not stream.faults


def test_the_stand_in_notices_a_missing_wait(stream):
    with stream:
        stream.copy(stream.allocate(torch.ones(2), device="cpu", pin_memory=True), torch.ones(2))
    stream.wait_event(1)
    assert stream.faults == [
        "allocated on the side stream",
        "copied out of order",
        "freed before its copy ended",
    ]
    stream.faults.clear()


def test_sending_waits_only_for_the_copy_before_last(stream):
    copies, memories, sent = HostCopies(), [], []
    for value in range(4):
        tensor = torch.full((3,), float(value))
        memories.append(StorageWeakRef(tensor.untyped_storage()))
        sent.append(copies.send(tensor))
    del tensor
    assert stream.done == 2
    assert [memory.expired() for memory in memories] == [True, True, False, False]
    assert [copy.fetch().tolist() for copy in sent * 2] == [[value] * 3 for value in range(4)] * 2
    assert all(memory.expired() for memory in memories)


def test_a_prefetch_copies_once_and_nothing_waits_for_it_until_the_fetch(stream):
    copy = HostCopies().send(torch.ones(3))
    copy.prefetch()
    copy.prefetch()
    assert (stream.done, len(stream.queue)) == (1, 1)
    assert copy.fetch().tolist() == [1, 1, 1]
    assert stream.record_event() == 2


def test_a_prefetch_that_is_dropped_is_waited_for(stream):
    copy = HostCopies().send(torch.ones(3))
    copy.prefetch()
    del copy
    assert stream.done == 2


@pytest.mark.parametrize("block", [offload("blocks.{*}"), wrappers("blocks.{*}")])
def test_gradients_survive_the_latest_copies(block, stream):
    plain, model = Stack(), Stack()
    with apply_features(model, block):
        for each in (plain, model):
            first, abandoned, last = (each(states(seed=seed) * 1) for seed in range(3))
            first.backward(retain_graph=True)
            last.backward()
            first.backward()
            del abandoned
    assert stream.done > 12
    assert_same(gradients(model), gradients(plain))


def test_without_streams_a_copy_is_still_apart_from_its_source():
    tensor = torch.ones(3)
    copy = HostCopies().send(tensor)
    tensor.zero_()
    assert copy.fetch().tolist() == [1, 1, 1]
