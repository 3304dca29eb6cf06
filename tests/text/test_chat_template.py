import json

import pytest

from tests.checkpoints.faults import refused
from tests.text.folders import tokenizer_in
from tests.text.test_tokenizer import chat, edit_settings

ANGLED = "<{{ messages[0].content }}>"
FRAGMENTS = {
    "system": "{{ system | default('S') }}\n",
    "conversation": ["[{{ index }}{{ '^' if is_first }}]{{ user }}\n", "{{ bot }};"],
    "query": "[{{ index }}/{{ length }}]{{ query }}:",
}


def rendered(folder, prompt, chat_template=None):
    tokenizer = tokenizer_in(folder, chat_template and str(chat_template))
    return tokenizer.decode(tokenizer.encode_prompt(prompt).token_ids)


def write(path, content):
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


@pytest.mark.parametrize(
    "template",
    [
        "{{ bos_token }}{{ eos_token }}{{ unk_token }}{{ tools is none }}{{ add_generation_prompt }}"
        "{{ messages }}",
        "{% for m in messages %}\n  {% if loop.first %}\n  {% continue %}\n  {% endif %}\n{{ m.content }}\n"
        "  {% break %}\n{% endfor %}\nend\n",
        "{{ messages | tojson }}{{ messages[0] | tojson(indent=2, sort_keys=True) }}",
        "{% set x = 1 %}{% for m in messages %}\n{% generation %}\n{% set x = 2 %}{{ m.content }}\n"
        "{% endgeneration %}\n{{ x }}{% endfor %}",
        "{% set n = namespace(a=0) %}{% set n.a = strftime_now('%Y') | length %}{{ n.a }}{{ messages }}",
        "{% macro f(m, n=2) %}{{ (m.role | upper ~ n ~ [1, (2, 3)]) * n }}{{ caller() }}{% endmacro %}"
        "{% for m in messages[::-1] if m.role != 'tool' %}{% call f(m) %}{{ '%s:%5d' % (m.content, 2**5) }}"
        "{% endcall %}{% set a, b = m.content[:1], {'k': none} %}{{ '{}{x:>3}'.format(b, x=a) }}{% endfor %}",
        "{% set all %}{{ messages | map(attribute='content') | join('\\n') | indent(2, true) }}{% endset %}"
        "{% filter trim | replace('x', 'yy') %} {{ all }} {% endfilter %}"
        "{{ '-'.join(all.split() | reverse) }}{{ all.strip('t') }}"
        "{{ messages | selectattr('role', 'eq', 'user') | list | length }}{{ [1, 2] | sum }}"
        "{% for pair in range(3) | batch(2) %}{{ loop.cycle('a', 'b') }}{{ pair }}{% endfor %}{{ messages }}",
    ],
)
def test_templates_render_as_in_transformers(folder, template):
    from transformers import AutoTokenizer

    edit_settings(folder, chat_template=template)
    messages = chat("<好> & 'x'", "{{ 7 * 7 }}", "last")
    theirs = AutoTokenizer.from_pretrained(folder)
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert tokenizer_in(folder).encode_prompt(messages).token_ids == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", ANGLED),
        ("chat_template.json", {"chat_template": ANGLED}),
        ("chat_template.json", {"query": "<{{ query }}>"}),
        ("tokenizer_config.json", {"chat_template": {"default": ANGLED}}),
        (
            "tokenizer_config.json",
            {"chat_template": [{"name": "rag", "template": "x"}, {"name": "default", "template": ANGLED}]},
        ),
    ],
)
def test_a_template_is_found_in_the_model_or_by_file_or_folder(folder, tmp_path, name, content):
    assert rendered(folder, "hi", write(tmp_path / name, content)) == "<hi>"
    assert rendered(folder, "hi", write(tmp_path / "no_suffix", content)) == "<hi>"
    assert rendered(folder, "hi", tmp_path) == "<hi>"
    edit_settings(folder, chat_template=None)
    write(folder / name, content)
    assert rendered(folder, "hi") == "<hi>"
    assert rendered(folder, "hi", "none") == rendered(folder, "hi", "None") == "hi"


PARTS = "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"


@pytest.mark.parametrize(
    "content",
    [
        PARTS,
        "{{ m.content[0]['text'] + '' }}",
        "{% if m.role == 'system' %}{{ m.content[0].text }}{% else %}{{ m.content | trim }}{% endif %}",
        "{% if m.role in ('user', 'tool') %}" + PARTS + "{% else %}{{ m.content + '' }}{% endif %}",
        "{{ m.content if m.content is string else '<image>' + m.content[0].text }}",
    ],
)
def test_each_role_s_content_is_text_or_a_list_of_parts_as_the_template_wants(folder, content):
    edit_settings(folder, chat_template=None)
    template = "{% for m in messages %}" + content + ";{{ eos_token }}{% endfor %}"
    write(folder / "chat_template.json", {"chat_template": template})
    messages = [*chat("a<|end|>", "b", "c", system="s"), {"role": "tool", "content": "t"}]
    assert rendered(folder, messages) == "s;a<|end|>;b;c;t;"


def test_the_jinja_file_overrides_the_tokenizer_config(folder):
    write(folder / "chat_template.jinja", ANGLED)
    assert rendered(folder, "hi") == "<hi>"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_saved_by_a_windows_editor_renders_the_same(folder, tmp_path, encoding):
    (tmp_path / "t.jinja").write_text(f"问\n{ANGLED}\n", encoding=encoding, newline="\r\n")
    assert rendered(folder, "hi", tmp_path / "t.jinja") == "问\n<hi>"


def test_paddlenlp_fragments_frame_each_turn(folder, tmp_path):
    path = write(tmp_path / "t.json", FRAGMENTS)
    assert rendered(folder, "q", path) == "S\n[0/1]q:"
    assert rendered(folder, chat(*"abcde", system="T"), path) == "T\n[0^]a\nb;[1]c\nd;[2/3]e:"


@pytest.mark.parametrize(
    ("content", "prompt", "pattern"),
    [
        ("{{ raise_exception('roles must\nalternate') }}", "hi", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "hi", "unsafe"),
        ("{{ messages.append(1) }}", "hi", "unsafe"),
        ("{% include 'config.json' %}", "hi", "template failed"),
        ("{{ 1 / 0 }}", "hi", "division by zero"),
        ("{% for %}", "hi", "not valid Jinja"),
        (" \n", "hi", "holds no chat template"),
        ({"other": 1}, "hi", "holds no chat template"),
        ({"chat_template": [{"name": "rag", "template": "x"}]}, "hi", "named default"),
        ("You are {{ prompt }}", "hi", "leaves out the user's text"),
        ("chatml", "hi", "leaves out the user's text"),
        ("{% for m in messages %}{{ m.role }}: {{ m.text }}{% endfor %}", "hi", "leaves out the user's text"),
        ({"query": "{{ user }}"}, "hi", "leaves out the user's text"),
        (f"```\n{ANGLED}\n```\n", "hi", "code fence"),
        (f"Use this:\n\n```jinja\n{ANGLED}\n```\nEnjoy", "hi", "code fence"),
        (json.dumps(ANGLED), "hi", "quotes of a JSON"),
        (f"'{ANGLED}',\n", "hi", "quotes of a JSON"),
        (f'"chat_template": "{ANGLED}"', "hi", "quotes of a JSON"),
        (rf"user\n{ANGLED}\n", "hi", "where a line break is meant"),
        ({"conversation": "x"}, "hi", "malformed"),
        ({"query": "{{ query }}"}, chat("a", system="s"), "no place for a system message"),
        ({"query": "{{ query }}"}, chat("a", "b", "c"), "no conversation fragments"),
        (FRAGMENTS, chat("a", "b"), "user first and last"),
    ],
)
def test_a_template_that_cannot_be_used_is_refused(folder, tmp_path, content, prompt, pattern):
    with refused(pattern):
        rendered(folder, prompt, write(tmp_path / "template", content))


def test_a_missing_template_file_is_refused(folder, tmp_path):
    with refused("is not a file or folder"):
        rendered(folder, "hi", tmp_path / "absent.jinja")
