"""What Megatron needs in order to be imported on a machine with no GPU."""

import importlib.abc
import importlib.machinery
import sys
import types
import typing
from unittest import mock


class _AbsentTriton(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "triton":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__version__="3.5.0", __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def answer_import_probes():
    """Megatron looks for Triton and a device as it is imported."""
    import torch
    import torch._dynamo  # before Triton seems to exist
    import typing_extensions

    typing.override = typing_extensions.override  # new in Python 3.12
    sys.meta_path.insert(0, _AbsentTriton())
    torch.compile = lambda function=None, **_: function or (lambda inner: inner)
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(major=9, minor=0)
