import importlib
import sys
import textwrap

import pytest

LIBRARY = {
    "lib/__init__.py": "from lib.ops import scale",
    "lib/ops.py": """
        FAST = False

        def scale(x):
            return 2 * x

        def shift(x):
            return x + 1

        class Base:
            borrowed = staticmethod(shift)

            def method(self, x):
                return x

            @staticmethod
            def static(x):
                return x

            @classmethod
            def named(cls, x):
                return cls.__name__ + x

        class Child(Base):
            pass
    """,
    "lib/user.py": "from lib.ops import scale, scale as double\nQUIET = False",
    "lib/late.py": "from lib.ops import scale, scale as twice",
    "lib/broken.py": "import lib_dependency_that_is_absent",
    "lib_mindspeed_shardwise.py": "from lib.ops import scale",
    "lib_plugin.py": """
        from lib.ops import scale as plain

        def faster(x):
            return plain(x) + 100
    """,
}


@pytest.fixture
def lib(tmp_path, monkeypatch):
    """A small library to patch, with `lib.ops` and `lib.user` imported."""
    for name, source in LIBRARY.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("lib.user")
    yield sys.modules["lib"]
    for name in [name for name in sys.modules if name == "lib" or name.startswith(("lib.", "lib_"))]:
        del sys.modules[name]
