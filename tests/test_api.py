"""The Python API as a notebook user meets it: `help()`, tab completion and typos."""

import inspect
import re

import pytest

import actcache


def public_objects(module=actcache, path="actcache"):
    for name in dir(module):
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_objects(value, f"{path}.{name}")
            continue
        yield f"{path}.{name}", value
        if inspect.isclass(value):
            members = (member for member in getattr(value, "PUBLIC", ()) if hasattr(value, member))
            yield from ((f"{path}.{name}.{member}", getattr(value, member)) for member in members)


PUBLIC = dict(public_objects())
FUNCTIONS = {name: value for name, value in PUBLIC.items() if inspect.isfunction(value) or inspect.ismethod(value)}
# Their keywords are the user's own columns, and transformers' settings.
OPEN_ENDED = {"actcache.Cache.select", "actcache.Cache.exclude", "actcache.Model.generate"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_help_explains_every_parameter_and_has_an_example(name):
    function = FUNCTIONS[name]
    text = inspect.getdoc(function)
    assert ">>> " in text
    assert not re.search(r"^\s*\{\w+\}$", text, re.MULTILINE)
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name != "self":
            assert re.search(rf"^\s+\**{parameter.name}: \S", text, re.MULTILINE), parameter.name
            assert parameter.annotation is not parameter.empty
            assert parameter.kind != parameter.VAR_KEYWORD or name in OPEN_ENDED


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - OPEN_ENDED))
def test_a_mistyped_option_gets_the_nearest_name(name):
    parameters = [each for each in inspect.signature(FUNCTIONS[name]).parameters if each != "self" and len(each) > 2]
    for parameter in parameters[-1:]:
        with pytest.raises(actcache.ActcacheError, match=f"did you mean '{parameter}'"):
            FUNCTIONS[name](**{parameter + "z": 1})


def test_everything_else_has_a_docstring():
    described = (property, type)
    assert not [name for name, value in PUBLIC.items() if isinstance(value, described) and not value.__doc__]


def test_a_model_and_a_cache_show_no_internals(loaded, text_cache):
    model, cache = loaded("llama"), text_cache()
    assert isinstance(model, actcache.Model)
    assert model.tokenizer.decode(model.tokenizer.encode("a cat"), skip_special_tokens=True) == "a cat"
    for value in (model, cache, model.stages):
        assert all(hasattr(type(value), name) or name in vars(value) for name in dir(value))
        assert not {"learnt", "contents", "envoys"} & set(dir(value))
        assert len(repr(value)) < 300 and "\n" not in repr(value)


def test_errors_name_pythons_options(loaded):
    with pytest.raises(actcache.ActcacheError, match="window") as raised:
        loaded("llama").capture("a" * 2000)
    assert "--" not in str(raised.value)
