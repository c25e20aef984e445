import importlib
import subprocess
import sys
import types

import pytest

from shardwise.patching import PatchError, PatchManager

SCALE = "lib.ops.scale"


@pytest.fixture
def patches(lib):
    manager = PatchManager()
    yield manager
    manager.remove_patches()


def triple(x):
    return 3 * x


def plus_one(function):
    return lambda x: function(x) + 1


def negated(function):
    return lambda x: -function(x)


def state():
    """Everything that the library's modules and classes hold."""
    modules = {name: module for name, module in sys.modules.items() if name.split(".")[0] == "lib"}
    holders = [*modules.values(), modules["lib.ops"].Base, modules["lib.ops"].Child]
    return modules, [dict(vars(holder)) for holder in holders]


def test_registering_only_records(lib, patches):
    patches.register_patch(SCALE, triple)
    assert lib.ops.scale(1) == 2
    patches.apply_patches()
    assert lib.ops.scale is triple


def test_wrappers_surround_the_replacement_once_each_with_later_ones_outside(lib, patches):
    for wrapper in (plus_one, negated, plus_one):
        patches.register_wrapper(SCALE, wrapper)
        patches.apply_patches()
    assert lib.ops.scale(1) == -3
    patches.register_patch(SCALE, triple)
    patches.apply_patches()
    assert lib.ops.scale(1) == lib.user.double(1) == -4


def test_forcing_a_replacement_keeps_the_wrappers(lib, patches):
    patches.register_patch(SCALE, lambda x: 0)
    patches.register_wrapper(SCALE, plus_one)
    patches.register_patch(SCALE, triple, force_patch=True)
    patches.apply_patches()
    assert lib.ops.scale(1) == 4


def test_a_misspelt_target_is_refused_not_created(lib, patches):
    before = state()
    for target in ("lib.ops.scael", "lib.ops.Base.metod", "lib.opps.scale", "lib_absent.f"):
        patches.register_patch(target, triple)
        with pytest.raises(PatchError, match=f"cannot patch {target}: .* does not exist"):
            patches.apply_patches()
    assert state() == before
    patches.register_patch("lib.ops.scael", triple)
    with pytest.raises(PatchError, match="nearest: scale"):
        patches.apply_patches()


@pytest.mark.parametrize("target", ["", "lib..ops", "lib.ops:scale", triple])
def test_a_target_is_a_dotted_path(patches, target):
    with pytest.raises(PatchError, match="not a dotted path"):
        patches.register_patch(target, triple)


def test_aliases_are_rebound_whatever_their_name(lib, patches):
    patches.register_patch(SCALE, triple)
    patches.apply_patches()
    assert lib.scale is lib.user.scale is lib.user.double is triple


def test_removal_restores_aliases_whatever_their_module_is_called(lib, patches):
    module, before = importlib.import_module("lib_mindspeed_shardwise"), state()
    patches.register_patch(SCALE, triple)
    patches.apply_patches()
    assert module.scale is triple
    patches.remove_patches()
    assert module.scale is lib.ops.scale
    assert state() == before


def test_removal_restores_later_aliases_but_not_the_replacement_itself(lib, patches):
    original, plugin = lib.ops.scale, importlib.import_module("lib_plugin")
    faster = lib.user.faster = plugin.faster
    patches.register_patch(SCALE, faster)
    patches.apply_patches()
    late = importlib.import_module("lib.late")
    late.faster = plugin.faster
    assert late.twice is faster
    patches.remove_patches()
    assert late.scale is late.twice is original
    assert plugin.faster is lib.user.faster is late.faster is faster


def test_a_replacement_can_call_the_original_that_it_imported(lib, patches):
    patches.register_patch(SCALE, importlib.import_module("lib_plugin").faster)
    patches.apply_patches()
    assert lib.user.double(1) == 102


def test_an_equal_constant_is_not_an_alias(lib, patches):
    patches.register_patch("lib.ops.FAST", True)
    patches.apply_patches()
    assert (lib.ops.FAST, lib.user.QUIET) == (True, False)
    lib.user.LATER = True
    patches.remove_patches()
    assert (lib.ops.FAST, lib.user.LATER) == (False, True)


def test_static_and_class_methods_keep_their_kind(lib, patches):
    before = state()
    patches.register_patch("lib.ops.Base.static", triple)
    patches.register_wrapper("lib.ops.Base.named", lambda named: lambda cls, x: named(cls, x) + "!")
    patches.register_wrapper("lib.ops.Base.method", lambda method: lambda self, x: method(self, x) + 1)
    patches.apply_patches()
    child = lib.ops.Child()
    assert (child.static(1), child.named("?"), child.method(1)) == (3, "Child?!", 2)
    patches.remove_patches()
    assert (child.static(1), child.named("?"), child.method(1)) == (1, "Child?", 1)
    assert state() == before


def test_an_inherited_attribute_is_patched_for_the_subclass_only(lib, patches):
    patches.register_wrapper("lib.ops.Child.static", plus_one)
    patches.apply_patches()
    assert (lib.ops.Child().static(1), lib.ops.Base().static(1)) == (2, 1)
    patches.remove_patches()
    assert "static" not in vars(lib.ops.Child)


def test_a_function_that_a_class_borrows_is_unchanged_elsewhere(lib, patches):
    patches.register_patch("lib.ops.Base.borrowed", triple)
    patches.apply_patches()
    assert (lib.ops.Base.borrowed(5), lib.ops.shift(5)) == (15, 6)


def test_a_method_of_a_replaced_class(lib, patches):
    before, other = state(), type("Other", (lib.ops.Base,), {})
    patches.register_patch("lib.ops.Child", other)
    patches.register_wrapper("lib.ops.Child.static", plus_one)
    patches.apply_patches()
    assert other.static(1) == 2
    patches.remove_patches()
    assert other.static(1) == 1
    assert state() == before


def test_a_module_can_be_replaced(lib, patches):
    before, other = state(), types.ModuleType("other")
    patches.register_patch("lib.user", other)
    patches.apply_patches()
    assert importlib.import_module("lib.user") is lib.user is other
    patches.remove_patches()
    assert state() == before


def test_a_removed_wrapper_is_gone_after_reapplying(lib, patches):
    original = lib.ops.scale
    patches.register_wrapper(SCALE, plus_one)
    patches.register_wrapper(SCALE, negated)
    patches.apply_patches()
    patches.remove_wrappers(SCALE, "plus_one")
    patches.apply_patches()
    assert lib.user.double(1) == -2
    with pytest.raises(PatchError, match="has no wrapper plus_one"):
        patches.remove_wrappers(SCALE, plus_one)
    patches.remove_wrappers(SCALE)
    patches.apply_patches()
    assert lib.user.double is original
    with pytest.raises(PatchError, match="has no wrappers"):
        patches.remove_wrappers(SCALE)


def test_a_stub_stands_in_only_for_what_is_missing(lib, patches):
    patches.register_patch(SCALE, create_dummy=True)
    patches.register_patch("lib.ops.fused", create_dummy=True)
    patches.apply_patches()
    assert lib.ops.scale(1) == 2
    with pytest.raises(RuntimeError, match=r"lib\.ops\.fused is not installed"):
        lib.ops.fused()


def test_dummy_modules_are_importable_and_then_removed(lib, patches):
    before = state()
    patches.register_patch("lib_apex.optimizers.adam", triple, create_dummy=True)
    patches.register_patch("lib.kernels.fused", triple, create_dummy=True)
    patches.register_patch("lib_engine", create_dummy=True)
    patches.apply_patches()
    assert importlib.import_module("lib_apex.optimizers").adam is lib.kernels.fused is triple
    assert importlib.util.find_spec("lib_engine").name == "lib_engine"
    patches.remove_patches()
    assert not [name for name in sys.modules if name.startswith("lib_")]
    assert state() == before


def test_an_imported_dummy_module_follows_later_patches(patches):
    patches.register_patch("lib_apex.adam", triple, create_dummy=True)
    patches.apply_patches()
    apex = importlib.import_module("lib_apex")
    patches.register_wrapper("lib_apex.adam", plus_one)
    patches.apply_patches()
    assert apex.adam(1) == 4


def test_a_module_that_fails_to_import_is_not_taken_for_a_missing_one(patches):
    patches.register_patch("lib.broken.f", triple, create_dummy=True)
    with pytest.raises(ModuleNotFoundError, match="lib_dependency_that_is_absent"):
        patches.apply_patches()


@pytest.mark.parametrize(
    ("target", "wrapper", "error"),
    [
        ("lib.ops.absent", plus_one, PatchError),
        ("lib.ops.shift", lambda function: 1 / 0, ZeroDivisionError),
        ("lib.ops.shift", lambda function: None, PatchError),
        ("builtins.int.bit_length", plus_one, TypeError),
    ],
)
def test_a_failed_application_changes_nothing(lib, patches, target, wrapper, error):
    patches.register_patch(SCALE, triple)
    patches.apply_patches()
    before = state()
    patches.register_wrapper(SCALE, negated)
    patches.register_patch("lib.kernels.fused", create_dummy=True)
    patches.register_wrapper(target, wrapper)
    with pytest.raises(error):
        patches.apply_patches()
    assert state() == before
    patches.apply_patches()
    assert state() == before


def test_a_name_does_not_decide_the_kind_of_patch(lib, patches):
    def scale_wrapper(x):
        return 5 * x

    patches.register_patch(SCALE, scale_wrapper)
    patches.register_wrapper(SCALE, plus_one)
    patches.apply_patches()
    assert lib.ops.scale(1) == 6


@pytest.mark.parametrize("path", [SCALE, "lib.user.double"])
def test_a_conflict_names_both_features_by_whichever_path(lib, patches, path):
    with patches.owned_by("first"):
        patches.register_patch(SCALE, triple)
    with pytest.raises(PatchError, match="first and second both replace"), patches.owned_by("second"):
        patches.register_patch(path, lambda x: 0)
        patches.apply_patches()


def test_two_paths_to_one_function_share_their_patches(lib, patches):
    before = state()
    patches.register_wrapper("lib.scale", plus_one)
    patches.register_patch(SCALE, triple)
    patches.apply_patches()
    assert lib.scale(1) == lib.ops.scale(1) == 4
    patches.remove_patches()
    assert state() == before


def test_managers_share_nothing(lib, patches):
    patches.register_patch(SCALE, triple)
    PatchManager().apply_patches()
    assert lib.ops.scale(1) == 2
    patches.apply_patches()
    PatchManager().remove_patches()
    assert lib.ops.scale(1) == 3


def test_the_packages_import_neither_torch_nor_megatron():
    code = "import sys, shardwise.patching, shardwise.megatron; print({'torch', 'megatron'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
