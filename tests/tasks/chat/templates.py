"""Chat templates written for these tests, each with one habit of a template in use today."""

_PROMPT = "{% if add_generation_prompt %}<|turn|>assistant\n"


def _template(answer, prompt="", head=""):
    """`answer` writes the assistant's turn `m`, and `prompt` is added to the prompt for one."""
    turn = "{% if m.role == 'assistant' %}" + answer + "{% else %}{{ m.content }}{% endif %}"
    turns = "{% for m in messages %}<|turn|>{{ m.role }}\n" + turn + "<|done|>\n{% endfor %}"
    return "{{ bos_token }}" + head + turns + _PROMPT + prompt + "{% endif %}"


_LAST_REASONS = (
    "{% if loop.last %}<think>\n{{ m.reasoning_content | default('') }}\n</think>\n\n{% endif %}{{ m.content }}"
)
_SWITCH = "{% if enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n\n{% else %}OPEN{% endif %}"

# Only the last answer has a reasoning block, which the model opens itself.
MAY_REASON = _template(_LAST_REASONS, _SWITCH.replace("OPEN", ""))
# The prompt opens the block.
OPENS_BLOCK = _template(_LAST_REASONS, _SWITCH.replace("OPEN", "<think>\n"))
# The prompt opens a block, and no answer is written with one.
DROPS_REASONING = _template("{{ m.content.split('</think>')[-1] | trim }}", "<think>\n")
# The prompt opens a block, and answers are written as they are.
KEEPS_CONTENT = _template("{{ m.content }}", "<think>")
STRIPS_REASONING = _template("{{ m.content.split('</think>')[-1] | trim }}")
ONLY_PARTS = _template("{{ m.content }}").replace("{{ m.content }}", "{{ m.content[0].text }}")
UNKNOWN_BLOCK = _template("{{ m.content }}", "<|ponder|>")
CHANNELS = _template(
    "{% if m.thinking and loop.last %}<mask>notes\n{{ m.thinking }}<pad><|turn|>assistant\n{% endif %}"
    "<mask>final\n{{ m.content }}"
)
DEFAULT_SYSTEM = _template(
    "{{ m.content }}", head="{% if messages[0].role != 'system' %}<|turn|>system\nBe kind.<|done|>\n{% endif %}"
)
DATED = _template("{{ m.content }}", head="Today is {{ strftime_now('%d %B %Y') }}.\n")
# A note goes with the last turn if that is the user's, so an answer rewrites what came before it.
MOVES_NOTE = _template("{{ m.content }}").replace("{% else %}", "{% else %}{{ 'Note. ' if loop.last else '' }}")
