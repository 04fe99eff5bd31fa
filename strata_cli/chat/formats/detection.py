"""Chooses a format by what a template does: it is given a call to write, and the format that reads it is the one."""

from dataclasses import replace

from strata_cli.chat.formats.cohere import COHERE, COHERE_RESPONSE
from strata_cli.chat.formats.deepseek import DEEPSEEK_V3, DEEPSEEK_V3_1, DSML
from strata_cli.chat.formats.gemma import GEMMA
from strata_cli.chat.formats.gigachat import GIGACHAT
from strata_cli.chat.formats.glm import GLM, HORIZON, HUNYUAN
from strata_cli.chat.formats.granite import GRANITE
from strata_cli.chat.formats.harmony import HARMONY
from strata_cli.chat.formats.hermes import GENERIC, HERMES
from strata_cli.chat.formats.inkling import INKLING
from strata_cli.chat.formats.json_lists import JSON_LIST, NEMOTRON_2
from strata_cli.chat.formats.kimi import KIMI_2, KIMI_3
from strata_cli.chat.formats.lfm import LFM
from strata_cli.chat.formats.llama import LLAMA
from strata_cli.chat.formats.minimax import MINIMAX_1, MINIMAX_2
from strata_cli.chat.formats.minimax_m3 import MINIMAX_3
from strata_cli.chat.formats.mistral import MISTRAL, MISTRAL_LIST, MISTRAL_THOUGHTS, MISTRAL_WITH_IDS
from strata_cli.chat.formats.muse import MUSE
from strata_cli.chat.formats.qwen_xml import QWEN_XML, SEED
from strata_cli.chat.formats.solar import SOLAR
from strata_cli.chat.markup.format import THINK, Format, Thoughts
from strata_cli.chat.markup.layout import layout
from strata_cli.chat.prompt.template import PROBE_ARGUMENTS, Template

# Where two could read the same call, or have the same signs, the first wins.
FORMATS = (
    *(HARMONY, MUSE, INKLING, SOLAR, COHERE_RESPONSE, COHERE, KIMI_2, KIMI_3, GEMMA, LFM),
    *(DEEPSEEK_V3, DEEPSEEK_V3_1, *DSML, MINIMAX_1, MINIMAX_2, MINIMAX_3, *HUNYUAN, HORIZON, *GIGACHAT),
    *(MISTRAL, MISTRAL_WITH_IDS, MISTRAL_LIST, SEED, QWEN_XML, GLM, GRANITE, HERMES, NEMOTRON_2, JSON_LIST, LLAMA),
)


def _reads(format_: Format, text: str) -> bool:
    calls, arguments = format_.calls, format_.calls.arguments.write(PROBE_ARGUMENTS)
    openers = calls.openers or calls.weak_openers
    return any(
        layout(f"{opener}{head}·{arguments}").find(text) is not None for opener in openers for head in calls.heads
    )


def _thoughts_in(evidence: str) -> Thoughts | None:
    known = [THINK, MISTRAL_THOUGHTS, *(f.thoughts for f in FORMATS if f.thoughts and not f.turn_start)]
    tags = ((thoughts, tag.strip()) for thoughts in known for tag in (*thoughts.openers, *thoughts.closers))
    return next((thoughts for thoughts, tag in tags if tag in evidence), None)


def format_of(template: Template) -> Format:
    evidence = template.source.replace('\\"', '"') + template.round_trip
    signed = [format_ for format_ in FORMATS if format_.signs and all(sign in evidence for sign in format_.signs)]
    if template.shows_calls:
        readers = [format_ for format_ in FORMATS if _reads(format_, template.round_trip)]
        # Signs tell apart the formats whose calls are alike.
        signed = [format_ for format_ in readers if format_ in signed or not format_.signs] or readers
    found = signed[0] if signed else GENERIC
    return found if found.thoughts else replace(found, thoughts=_thoughts_in(evidence))
