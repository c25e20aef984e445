from argparse import ArgumentParser, Namespace

import pytest

from shardwise import InputError
from shardwise.errors import flag
from shardwise.patching import Feature, FeatureManager, PatchError
from shardwise.patching.plugins import installed_features


class Logged(Feature):
    def __init__(self, name, log, level=2):
        super().__init__(name, level)
        self.note = lambda hook: log.append(f"{hook} {self.feature_name}")

    def register_args(self, parser):
        parser.add_argument(flag(self.feature_name), action="store_true")

    def pre_register_patches(self, patch_manager, args):
        self.note("early")

    def register_patches(self, patch_manager, args):
        self.note("patch")

    def pre_validate_args(self, args):
        self.note("pre")

    def post_validate_args(self, args):
        self.note("post")

    def validate_args(self, args):
        self.note("check")


class Scaling(Feature):
    def register_args(self, parser):
        parser.add_argument(flag(self.feature_name), type=int)

    def register_patches(self, patch_manager, args):
        patch_manager.register_patch("lib.ops.scale", lambda x: getattr(args, self.feature_name) * x)


def started(features, line):
    manager = FeatureManager(features)
    manager.apply_patches(manager.parse_known_args(line.split())[0])
    return manager


def test_names_are_normalised_and_unique():
    assert Feature(" Fast-Path ").feature_name == "fast_path"
    with pytest.raises(InputError, match=r"Feature and .*Scaling are both named a_b"):
        FeatureManager([Feature("a-b"), Scaling("a_b")])
    with pytest.raises(InputError, match="use 0, 1 or 2"):
        Feature("a", 3)


def test_each_hook_visits_every_feature_in_order():
    log = []
    manager = started([Logged(name, log) for name in "bca"], "--a --b")
    assert log == ["early b", "early a", "patch b", "patch a"]
    log.clear()
    with manager.validating(manager.args):
        log.append("library")
    pre, post, check = ([f"{hook} {name}" for name in "bca"] for hook in ("pre", "post", "check"))
    assert log == [*pre, "library", *post, *check]


def test_hidden_values_are_restored_when_validation_fails():
    log = []
    with pytest.raises(KeyError), FeatureManager([Logged("a", log)]).validating(Namespace()):
        raise KeyError
    assert log == ["pre a", "post a"]


def test_early_patches_are_in_place_before_the_others_are_registered(lib):
    class Shim(Feature):
        def pre_register_patches(self, patch_manager, args):
            patch_manager.register_patch("lib_dependency_that_is_absent", create_dummy=True)

        def register_patches(self, patch_manager, args):
            import lib.broken

            patch_manager.register_patch("lib.ops.FAST", lib.broken.__name__)

    started([Shim("shim", 0)], "")
    assert lib.ops.FAST == "lib.broken"


@pytest.mark.parametrize(
    ("line", "patched"),
    [
        ("", ["zero"]),
        ("--one --two", ["zero", "one", "two"]),
        ("--one --optimization-level 1", ["zero", "one"]),
        ("--optimization-level 0", ["zero"]),
    ],
)
def test_levels(line, patched):
    log = []
    started([Logged(name, log, level) for level, name in enumerate(["zero", "one", "two"])], line)
    assert [entry.split()[1] for entry in log if entry.startswith("patch")] == patched


def test_a_feature_asked_for_above_the_level_is_refused_before_any_hook():
    log = []
    with pytest.raises(InputError, match="--a needs --optimization-level 2, not 1"):
        started([Logged("a", log)], "--a --optimization-level 1")
    args = Namespace(a=True, optimization_level=0)
    with pytest.raises(InputError, match="not 0"), FeatureManager([Logged("a", log)]).validating(args):
        log.append("library")
    assert not log


def test_a_feature_that_is_on_by_default_yields_to_the_level_with_all_its_hooks():
    class Default(Logged):
        def register_args(self, parser):
            parser.add_argument("--no-a", dest="a", action="store_false")

    log = []
    manager = started([Default("a", log)], "--optimization-level 1")
    with manager.validating(manager.args):
        log.append("library")
    assert log == ["library"]


def test_the_early_parse_keeps_other_flags_untyped():
    others = ["--bf16", "--lr", "-1e-4", "--data-path", "a", "b", "--seed=3", "--fac", "--help"]
    args, left = FeatureManager([Scaling("factor")]).parse_known_args(
        [*others[:3], "--factor", "3", *others[3:]]
    )
    assert left == others
    assert (args.factor, args.bf16, args.lr, args.data_path, args.seed) == (3, True, "-1e-4", ["a", "b"], "3")
    with pytest.raises(InputError, match="--optimization-level: invalid choice"):
        started([], "--optimization-level 3")


def test_repatch_chooses_again(lib):
    original, manager = lib.ops.scale, started([Scaling("factor")], "--factor 3")
    assert lib.user.double(1) == 3
    manager.repatch({"factor": 4})
    assert lib.user.double(1) == 4
    manager.repatch({"factor": None})
    assert lib.user.double is original
    manager.repatch({"factor": 5})
    manager.remove_patches()
    assert lib.user.double is original


def test_a_conflict_names_both_features_and_changes_nothing(lib):
    class Early(Scaling):
        def pre_register_patches(self, patch_manager, args):
            patch_manager.register_patch("lib.ops.FAST", True)

    manager = started([Scaling("first"), Early("second")], "--first 3")
    with pytest.raises(PatchError, match=r"first and second both replace lib\.ops\.scale"):
        manager.repatch({"second": 4})
    assert (lib.ops.scale(1), lib.ops.FAST, manager.args.second) == (3, False, None)


def test_checks_between_arguments():
    feature = Feature("my-feature")
    for fine in (Namespace(my_feature=False, use_b=True), Namespace(my_feature=True, use_a=True)):
        feature.incompatible_check(fine, "use_b")
        feature.dependency_check(fine, "use_a")
    with pytest.raises(InputError, match="--my-feature does not work with --use-b"):
        feature.incompatible_check(Namespace(my_feature=True, use_b=1), "use_b")
    with pytest.raises(InputError, match="--my-feature needs --use-a"):
        feature.dependency_check(Namespace(my_feature=True), "use_a")


def test_a_feature_adds_a_choice_to_a_flag():
    parser = ArgumentParser()
    parser.add_argument("--norm", choices=("layer",))
    Feature.add_parser_argument_choices_value(parser, "--norm", "rms")
    assert [parser.parse_args(["--norm", each]).norm for each in ("layer", "rms")] == ["layer", "rms"]


def offer(folder, entries):
    (info := folder / "lib_extra-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lib-extra\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[test.features]\n{entries}")
    (folder / "lib_extra.py").write_text(
        "from shardwise.patching import Feature\n"
        "class A(Feature):\n    def __init__(self): super().__init__('a')\n"
        "class B(Feature):\n    def __init__(self): super().__init__('b')\n"
    )


def test_installed_features_come_in_the_order_of_their_entries_names(lib, tmp_path):
    offer(tmp_path, "second = lib_extra:A\nfirst = lib_extra:B\n")
    assert [feature.feature_name for feature in installed_features("test.features")] == ["b", "a"]


@pytest.mark.parametrize("value", ["lib_extra:Absent", "lib_absent:A", "builtins:dict"])
def test_a_faulty_entry_point_is_named(lib, tmp_path, value):
    offer(tmp_path, f"faulty = {value}\n")
    with pytest.raises(InputError, match=f"the entry point faulty = {value}"):
        installed_features("test.features")
