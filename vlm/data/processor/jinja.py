"""The chat templates that are written here, and the changes made to a model's own."""

import json
import re
from contextlib import suppress
from datetime import datetime

from transformers.utils.chat_template_utils import render_jinja_template

BYTE_TEMPLATE = """\
{% for message in messages %}{{ '<|' + message['role'] + '|>' + message['content'] + eos_token }}{% endfor %}
{% if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}"""

_DEFAULT = """\
{% for message in messages %}
{{ message['role'] | capitalize }}: {{ message['content'] }}{{ eos_token if message['role'] == 'assistant' else '' }}
{% endfor %}
{% if add_generation_prompt %}Assistant:{% endif %}"""

_FLATTEN = """\
{# Turns lists of text and images into the strings that the language model's own template, below, expects. #}
{% set flattened = namespace(messages=[]) %}
{% for message in messages %}
    {% if message['content'] is not string %}
        {% set lines %}
            {% for part in message['content'] %}
                {{- part['text'] if part['type'] == 'text' else IMAGE }}
            {% endfor %}
        {% endset %}
        {% set message = dict(message, content=lines[:-1]) %}
    {% endif %}
    {% set flattened.messages = flattened.messages + [message] %}
{% endfor %}
{% set messages = flattened.messages %}
"""

_LISTED = """\
{# Turns strings into the lists of parts that the template below expects. #}
{% set listed = namespace(messages=[]) %}
{% for message in messages %}
    {% if message['content'] is string %}
        {% set message = dict(message, content=[{'type': 'text', 'text': message['content']}]) %}
    {% endif %}
    {% set listed.messages = listed.messages + [message] %}
{% endfor %}
{% set messages = listed.messages %}
"""

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = datetime(2024, 7, 26)  # the day that Llama 3's templates fall back on


def default_template(starts_with_bos: bool) -> str:
    """For a model that has none. It needs no new tokens."""
    return "{{ bos_token -}}\n" + _DEFAULT if starts_with_bos else _DEFAULT


def accepting_images(template: str, image_token: str) -> str:
    """A language model's template, made to take content lists too. Each part gets a line of its own."""
    return _FLATTEN.replace("IMAGE", json.dumps(image_token, ensure_ascii=False)) + template


def accepting_strings(template: str, tokens: dict[str, str]) -> str:
    """A whole model's template may take only content lists, and its decoder may be wanted alone."""

    def shows_text(source: str) -> bool:
        with suppress(Exception):  # a template is a program, and can raise anything
            (text,), _ = render_jinja_template([[{"role": "user", "content": "Why?"}]], chat_template=source, **tokens)
            return "Why?" in text
        return False

    return _LISTED + template if not shows_text(template) and shows_text(_LISTED + template) else template


def with_fixed_date(template: str) -> str:
    """A template that tells the date would give other tokens to a run that resumes a day later."""
    return _TODAY.sub(lambda call: json.dumps(_FIXED_DAY.strftime(call[2]), ensure_ascii=False), template)
