"""Templates whose inference prompt begins the answer with a block of reasoning, and answers that hold one."""

import pytest

from tests.support.tokenizers import TEMPLATES, conversation, model_config, small_tokenizer, stock_ids, taught
from vlm.data.conversation import Conversation
from vlm.data.processor import compose_processor


def opening_with(opening, template):
    return template + "{% if add_generation_prompt %}{{ '" + opening + "' }}{% endif %}"


def without_reasoning(lead=""):
    return (
        "{% for m in messages %}<|open|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}" + lead + "{% endif %}"
        "{{ m.content.split('</think>')[-1] }}<|eot|>{% endfor %}{{ '<|open|>assistant\n' * add_generation_prompt }}"
    )


REASONERS = {
    "qwen3": TEMPLATES["thinking"],
    "opens": opening_with("<think>\n", TEMPLATES["thinking"]),  # Qwen3-Thinking-2507
    "closes": opening_with("<think>\n\n</think>\n\n", TEMPLATES["thinking"]),  # Qwen3.5 without thinking
    "strips": without_reasoning(),  # DeepSeek-R1's first form
    "opens and strips": opening_with("<think>\n", without_reasoning()),  # DeepSeek-R1
    "opens or closes": opening_with("<think>", without_reasoning("</think>")),  # GLM, for answers without reasoning
}


def processor_for(template, form=None):
    return compose_processor(small_tokenizer(template=REASONERS[template]), model_config(form))


@pytest.mark.parametrize("form", [None, "llava"])
@pytest.mark.parametrize(
    ("template", "targets"),
    [
        ("opens", "red<|eot|>\n</think>\n\nblue<|eot|>"),
        ("closes", "red<|eot|>blue<|eot|>"),
        ("opens and strips", "red<|eot|>blue<|eot|>"),
        ("opens or closes", "</think>red<|eot|></think>blue<|eot|>"),
    ],
)
def test_earlier_answers_lack_what_the_prompt_opens_the_last_one_with(template, targets, form):
    processor, talk = processor_for(template, form), conversation("a", "red", "b", "blue")
    asked = Conversation(talk.turns[:-1])
    prompt = stock_ids(processor.tokenizer, asked, prompting=True)
    example = processor.encode(talk, None)
    assert example.ids[: len(prompt)].tolist() == processor.prompt(asked).ids.tolist() == prompt
    assert taught(processor, example) == targets
