"""An export's chat template, in the forms that `transformers` has saved it in."""

import json

import pytest

from ovbisect import InputError
from ovbisect.model.inputs.chat import ChatTemplate

TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}{% generation %}[bot]{% endgeneration %}{% endif %}"
HELLO = [{"role": "user", "content": "<b>hé"}]


@pytest.mark.parametrize("form", ["file", "text", "list"])
def test_a_template_is_found_and_rendered(form, tmp_path):
    settings = {"bos_token": {"content": "<s>"}}
    if form == "file":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    elif form == "text":
        settings["chat_template"] = TEMPLATE
    else:
        settings["chat_template"] = [{"name": "tools", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert ChatTemplate.in_folder(tmp_path).render(HELLO) == "<s>[user]<b>hé[bot]"


def test_a_folder_may_have_no_template(tmp_path):
    assert ChatTemplate.in_folder(tmp_path) is None


@pytest.mark.parametrize("source", ["{{ messages.__class__.__mro__ }}", "{% if %}", "{{ raise_exception('no') }}"])
def test_a_template_that_fails_or_reaches_into_python_is_refused(source, tmp_path):
    (tmp_path / "chat_template.jinja").write_text(source)
    with pytest.raises(InputError, match=r"The chat template in .*chat_template\.jinja can't be used"):
        ChatTemplate.in_folder(tmp_path).render(HELLO)
