import copy
import dataclasses
import fnmatch
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rmm_fx import Policy, globs, policy_files
from rmm_fx.backend.options import parse_options
from rmm_fx.policy import matches
from rmm_fx.sketches.table import sketch_names
from tests.support.processes import ROOT

layer_settings = st.fixed_dictionaries(
    {},
    optional={
        "sketch": st.sampled_from(sketch_names()),
        "ratio": st.floats(1, 1e6),
        "min_rows": st.integers(1, 10**6),
        "center": st.booleans(),
        "rank": st.integers(0, 64),
    },
)
policies = st.builds(
    lambda base, layers, budget: Policy(**base, layers=layers, memory_budget=budget),
    layer_settings,
    st.dictionaries(st.text(min_size=1), layer_settings, max_size=4),
    st.none() | st.floats(0, 1),
)


@given(policy=policies, suffix=st.sampled_from(["toml", "json"]))
def test_survives_files_pickling_and_copying(tmp_path, policy, suffix):
    policy.save(tmp_path / f"policy.{suffix}")
    for twin in (
        Policy.load(tmp_path / f"policy.{suffix}"),
        pickle.loads(pickle.dumps(policy)),
        copy.deepcopy(policy),
    ):
        assert twin == policy
        assert hash(twin) == hash(policy)


@pytest.mark.parametrize("suffix", ["toml", "json"])
def test_files_of_the_first_release_open(suffix):
    rules = {"*.layers.0.*": {"sketch": "exact"}, "*.down_proj": {"ratio": 1.5, "rank": 16}}
    expected = Policy("importance", 8, 32, False, 4, rules, 0.5)
    assert Policy.load(ROOT / "tests" / "policies" / f"0.1.{suffix}") == expected


def test_is_immutable():
    rules = {"a": {"ratio": 2}}
    policy = Policy(layers=rules)
    rules["a"]["ratio"] = 3
    assert policy.layers == {"a": {"ratio": 2}}
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.ratio = 2
    with pytest.raises(TypeError):
        policy.layers["a"]["ratio"] = 3


def test_the_order_of_rules_counts():
    rules = {"*.q": {"ratio": 2}, "layers.0": {"ratio": 3}}
    policy, swapped = Policy(layers=rules), Policy(layers=dict(reversed(rules.items())))
    assert policy != swapped
    assert list(policy.layers) == ["*.q", "layers.0"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.q", True),
        ("layers.1", True),
        ("*.layers.1.*", True),
        ("layers.1.q.*", False),
        ("layers.", False),
        ("q", False),
        ("*.Q", False),
    ],
)
def test_a_pattern_matches_a_layer_or_a_module_around_it(pattern, expected):
    assert matches(pattern, ["layers.1.q"]) == expected
    assert not matches("layers.1", ["layers.10.q"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ration": 2}, "'ration'; did you mean 'ratio'"),
        ({"max_autotun": True}, "did you mean 'max_autotune'"),
        ({"max_autotune": "yes"}, "max_autotune"),
        ({"sketch": "gauss"}, "did you mean 'gaussian'.*countsketch"),
        ({"ratio": 0.25}, "ratio must be a number from 1 up"),
        ({"ratio": float("nan")}, "ratio"),
        ({"ratio": float("inf")}, "ratio"),
        ({"ratio": True}, "ratio"),
        ({"ratio": "8"}, "ratio"),
        ({"min_rows": 0}, "min_rows"),
        ({"rank": 1.5}, "rank must be a whole number"),
        ({"center": 1}, "center must be true or false"),
        ({"memory_budget": 50}, "memory_budget must be a number from 0 to 1"),
        ({"layers": ["q"]}, "layers must map"),
        ({"layers": {"q": "exact"}}, "rule 'q'.*table"),
        ({"layers": {"q": {"memory_budget": 1}}}, "rule 'q'.*unknown key"),
        ({"mode": "fast"}, "unknown mode.*max-autotune"),
        ({"compiler": "gcc"}, "unknown compiler"),
        ({"policy": {"ratio": 2}}, "must be a Policy or the path"),
        ({"custom_partitioner_fn": None}, "custom_partitioner_fn"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        parse_options(options=options)


def test_options_override_a_policy_and_keep_its_rules():
    base = Policy(ratio=8, rank=2, layers={"a": {"ratio": 2}})
    merged = parse_options(options={"policy": base, "ratio": 3, "layers": {"b": {}}}).policy
    assert merged == Policy(ratio=3, rank=2, layers={"b": {}, "a": {"ratio": 2}})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.toml", b'ratio = 8\r\nsketch = "dct"\r\nmin_rows = 32\r\n'),
        ("a.toml", b'\xef\xbb\xbfratio = 8\nsketch = "dct"\nmin_rows = 32'),
        ("a.TOML", b'ratio = 8.0  # note\nsketch = " DCT"\nmin_rows = 32.0\n'),
        (
            "a.json",
            b'\xef\xbb\xbf{"ratio": 8.0,\r\n"sketch": "Dct", "min_rows": 32, "layers": null}',
        ),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert repr(Policy.load(tmp_path / name)) == repr(Policy("dct", 8, 32))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", "ratio = 8".encode("utf-16"), "UTF-8"),
        ("a.toml", b"ratio = 1,5", "line 1"),
        ("a.toml", b"Ratio = 2", "did you mean 'ratio'"),
        ("a.toml", b"[layers.model.head]\nratio = 2", "quote a pattern"),
        ("a.toml", b'[layers."a"]\nsketch = "none"', "rule 'a'.*Valid values"),
        ("a.json", b'{"ratio": 2, "ratio": 3}', "twice"),
        ("a.json", b"[]", "table of keys"),
        ("a.json", b" " * (2**24 + 1), "at most 16 MiB"),
        ("a.yaml", b"ratio: 2", r"\.toml or \.json"),
    ],
    ids=range(9),
)
def test_a_wrong_file_is_named_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        Policy.load(tmp_path / name)


LONG = "k" * 2**22
EXTREME_FILES = {
    "deep.json": ("[" * 10**5, "nested too deeply"),
    "deep.toml": ("ratio = " + "[" * 10**5, "nested too deeply"),
    "tables.toml": ("ratio = " + "{a = " * 10**5, "nested too deeply"),
    "nested.json": ('{"ratio": ' + "[" * 300 + "]" * 300 + "}", "ratio must be a number"),
    "dotted.toml": ("rank = 1\n" + "a." * 40_000 + "a = 1", "line 2 has more than three parts"),
    "header.toml": ("[" + "'a' . \"b\"." * 10_000 + "a]", "more than three parts"),
    "quotes.toml": ('a = "' + '\\"' * 10**5, "Unterminated"),
    "glob.toml": (f'[layers."{"[" * 20_000}"]', "at most 1000 characters"),
    "key.json": (f'{{"{LONG}": 1}}', "unknown key.*Valid keys"),
    "twice.json": (f'{{"{LONG}": 1, "{LONG}": 1}}', "appears twice"),
    "twice.toml": (f"[{LONG[:9999]}]\n" * 2, "twice.*line 2"),
    "value.json": (f'{{"sketch": "{LONG}"}}', "unknown sketch.*Valid values"),
    "huge.toml": (f"ratio = {10**400}", "ratio must fit in a float"),
    "hex.toml": ("min_rows = 0x" + "f" * 10**4, "min_rows must fit in a float"),
    "digits.json": ('{"rank": ' + "9" * 10**4 + "}", "digits"),
}


@pytest.mark.parametrize("name", EXTREME_FILES)
def test_an_extreme_file_is_refused_in_a_line(tmp_path, name):
    content, message = EXTREME_FILES[name]
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"{name}: .*{message}") as caught:
        Policy.load(tmp_path / name)
    assert len(str(caught.value)) < len(str(tmp_path)) + 500
    assert caught.value.__cause__ is None


@pytest.mark.parametrize(
    "options",
    [{"ratio": 10**400}, {"rank": 10**5000}, {LONG: 1}, {"policy": [LONG]}, {"layers": {LONG: {}}}],
    ids=range(5),
)
def test_an_extreme_option_is_refused_in_a_line(options):
    with pytest.raises(ValueError, match=r"^.{20,400}$"):
        parse_options(options=options)


def test_dots_in_strings_comments_and_numbers_are_not_taken_for_a_long_key(tmp_path):
    (tmp_path / "a.toml").write_text(
        "# see a.b.c.d.e, and don't mind this quote\n"
        "sketch = '''\ndct'''\n"
        "layers.'a.b.c.d'.ratio = 1.5\n"
        'layers."\\".a.b.c#" = {ratio = 2.5, min_rows = 1e30}  # f.g.h.i\n'
    )
    rules = {"a.b.c.d": {"ratio": 1.5}, '".a.b.c#': {"ratio": 2.5, "min_rows": 1e30}}
    assert Policy.load(tmp_path / "a.toml") == Policy("dct", layers=rules)


def test_a_file_that_could_not_be_loaded_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(policy_files, "LARGEST_FILE", 10)
    with pytest.raises(ValueError, match=r"a\.toml: a policy file is at most"):
        Policy().save(tmp_path / "a.toml")
    assert not (tmp_path / "a.toml").exists()


@settings(max_examples=300)
@given(
    patterns=st.lists(st.text("ab..**?[]!-", min_size=1, max_size=7), unique=True, max_size=8),
    names=st.lists(st.text("aab..[]!", max_size=6), max_size=3),
)
def test_the_index_finds_what_fnmatch_would_in_order(patterns, names):
    expected = [
        pattern
        for pattern in patterns
        if any(
            fnmatch.fnmatchcase(spelling, glob)
            for name in names
            for spelling in (name, f".{name}")
            for glob in (pattern, f"{pattern}.*")
        )
    ]
    assert Policy(layers={pattern: {} for pattern in patterns}).matching(names) == expected
    assert [pattern for pattern in patterns if matches(pattern, names)] == expected


@pytest.mark.parametrize("form", ["model.layers.{}.experts.{}", "*.layers.{}.*.{}.up"])
def test_a_rule_for_each_of_17000_layers_opens_and_few_are_tried(tmp_path, monkeypatch, form):
    rules = {form.format(*divmod(n, 130)): {"ratio": 2} for n in range(17_000)}
    Policy(layers=rules).save(tmp_path / "a.json")
    policy, tried = Policy.load(tmp_path / "a.json"), []
    match = globs._Glob.matches
    monkeypatch.setattr(globs._Glob, "matches", lambda *args: tried.append(1) or match(*args))
    assert policy.layers == rules
    assert policy.matching(["model.layers.7.experts.99.up"]) == [form.format(7, 99)]
    assert len(tried) <= (300 if "*" in form else 1)


def test_using_a_policy_does_not_change_its_pickle():
    policy = Policy(layers={"*.a": {"ratio": 2}})
    before = pickle.dumps(policy)
    assert {policy: policy.matching(["b.a"])} == {pickle.loads(before): ["*.a"]}
    assert pickle.dumps(policy) == before


# The top level, the level over it, and the sketch, ratio and noise limit that result.
LEVELS = [
    ({}, {}, ("auto", None, 0.05)),
    ({}, {"ratio": 2}, ("auto", 2, None)),
    ({}, {"sketch": "dct"}, ("dct", 4, None)),
    ({"max_noise": 0.2}, {"sketch": "importance"}, ("importance", 4, None)),
    ({"max_noise": 0.2}, {"rank": 2}, ("auto", None, 0.2)),
    ({"max_noise": 0}, {"sketch": "auto"}, ("auto", None, 0)),
    ({"ratio": 8}, {"sketch": "dct"}, ("dct", 8, None)),
    ({"ratio": 8}, {"max_noise": 0.05}, ("auto", None, 0.05)),
    ({"ratio": 8}, {"max_noise": 0}, ("auto", None, 0)),
    ({"sketch": "dct"}, {"max_noise": 0.1}, ("auto", None, 0.1)),
    ({"sketch": "dct"}, {"sketch": "auto"}, ("auto", 4, None)),
    ({"sketch": "importance"}, {"max_noise": 0.1}, ("importance", None, 0.1)),
    ({"sketch": "exact"}, {"sketch": "auto"}, ("auto", None, 0.05)),
]


@pytest.mark.parametrize(("top", "over", "expected"), LEVELS)
def test_a_rule_or_an_option_chooses_between_a_ratio_and_a_limit(top, over, expected, tmp_path):
    Policy(**top, layers={"a": over}).save(tmp_path / "policy.toml")
    by_rule = Policy.load(tmp_path / "policy.toml").settings("a")
    by_option = parse_options(options={"policy": Policy(**top), **over}).policy
    for found in (by_rule, by_option):
        assert (found.sketch, found.ratio, found.max_noise) == expected


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"ratio": 4, "max_noise": 0.05}, "not both"),
        ({"sketch": "dct", "max_noise": 0.1}, "'dct' takes a ratio"),
        ({"max_noise": -1}, "from 0 up"),
        ({"max_noise": "5%"}, "from 0 up"),
    ],
)
def test_a_wrong_limit_is_refused_at_every_level(keys, cause):
    makers = Policy.from_dict, lambda k: Policy(layers={"a": k}), lambda k: parse_options(None, k)
    for make in makers:
        with pytest.raises(ValueError, match=cause):
            make(keys)


def test_the_default_limit_gives_way_to_a_ratio():
    assert Policy() == Policy(max_noise=0.05)
    assert dataclasses.replace(Policy(), ratio=8) == Policy(ratio=8)


def test_the_first_releases_default_policy_keeps_its_ratio():
    assert Policy.load(ROOT / "tests" / "policies" / "0.1-default.toml") == Policy(ratio=4)


@pytest.mark.parametrize("suffix", [".toml", ".json"])
def test_bits_and_chunk_loss_are_saved_and_overridden(tmp_path, suffix):
    policy = Policy(bits=4.0, chunk_loss=False, layers={"a": {"bits": None}, "b": {"bits": 8}})
    policy.save(tmp_path / f"policy{suffix}")
    assert Policy.load(tmp_path / f"policy{suffix}") == policy
    assert [policy.settings(rule).bits for rule in (None, "a", "b")] == [4, None, 8]
    assert policy.under({"ratio": 2}).to_dict().items() >= {"bits": 4, "chunk_loss": False}.items()
    assert policy.under({"bits": None, "chunk_loss": True}) == Policy(layers=policy.layers)


@pytest.mark.parametrize("bits", [0, 2, 16, True, "4", 4.5])
def test_other_bits_are_refused(bits):
    with pytest.raises(ValueError, match="bits must be 8 or 4"):
        Policy(bits=bits)
