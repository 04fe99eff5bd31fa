"""A model with no weights that tries to write a given text, through the real sampler, grammars and parser."""

import re
from types import SimpleNamespace

import gguf
import numpy as np

from strata_cli.base.sampling import Sampling
from strata_cli.chat.collected_reply import CollectedReply
from strata_cli.chat.prompt.prompter import Prompter
from strata_cli.chat.prompt.template import Template
from strata_cli.engine.sequence import Sequence
from strata_cli.llama.grammar import Grammars
from strata_cli.llama.vocabulary import load_vocabulary

END = "<|endoftext|>"
_TAGS = re.compile(r"<[|｜]?/?[\w▁:|\"]+[|｜]?>|\[/?[A-Z_]+\]|｜DSML｜|\]<\]minimax\[>\[")
_PLAIN_TAGS = ("<parameter", "</parameter", "</function", "</invoke", "<function", "<key", "</key")
# As in real vocabularies, these reach across the joints of the markup.
_PIECES = ("=we", "=wr", '"we', '"wr', ".we", ".wr", ":we", ":wr", ">\n", "\n\n", '{"', '":', '"}', "}}", "</", "ather")


def _write_vocabulary(path, specials):
    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, END: kinds.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)} | dict.fromkeys(("▁", *_PIECES), kinds.NORMAL)
    tokens |= {text: kinds.CONTROL if text[1] in "|｜" or text[0] == "[" else kinds.USER_DEFINED for text in specials}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_eos_token_id(list(tokens).index(END))
    writer.add_add_space_prefix(False)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


class Puppet:
    def __init__(self, folder, source):
        template = Template(source, "", END)
        self.format = Prompter(template, {}).format
        specials = {tag for tag in _TAGS.findall(self.format.markup) if not tag.startswith(_PLAIN_TAGS)}
        # With both of its end tokens there, llama.cpp doesn't take Harmony's <|end|> for one.
        specials |= {"<|return|>", "<|call|>"} if "<|end|>" in specials else set()
        _write_vocabulary(folder / "vocabulary.gguf", sorted(specials))
        self.vocabulary = vocabulary = load_vocabulary([folder / "vocabulary.gguf"])
        self.prompter = Prompter(template, vocabulary.special)
        self._pieces = {vocabulary.piece(token): token for token in range(vocabulary.size)}
        self._model = SimpleNamespace(
            vocabulary=vocabulary,
            grammars=Grammars(vocabulary),
            plan=SimpleNamespace(context=4096),
            default_sampling=Sampling(temperature=0, top_k=1, top_p=1, min_p=0, repeat_penalty=1),
            samplers=None,
            kernels=None,
        )
        self._closers = [token for piece, token in self._pieces.items() if re.search(rb'["<>\]})]', piece)]
        self.steered = False

    def _wish(self, rest):
        return next((self._pieces[rest[:size]] for size in range(40, 0, -1) if rest[:size] in self._pieces), None)

    def reply(self, turn, text, *, resume="", seed=0):
        """Once steered off its text it writes noise, until that ends in `resume`, from where it goes on."""
        request = self.prompter.request(turn, self.prompter.prompt(turn), [1])
        sequence, noise, rest = Sequence(0, request, self._model), np.random.default_rng(seed), text.encode()
        self.steered = lost = False
        while not sequence.finished:
            logits = noise.normal(size=self.vocabulary.size).astype(np.float32)
            logits[self._closers] += 1
            wish, place = None if lost else self._wish(rest), len(sequence.tokens)
            logits[self.vocabulary.eos if wish is None else wish] = 100
            sequence.advance(logits)
            if wish is not None and sequence.tokens[place : place + 1] == [wish]:
                rest = rest[len(self.vocabulary.piece(wish)) :]
            elif not lost and not sequence.finished:
                self.steered = lost = True
            if lost and resume and self.vocabulary.decode(sequence.tokens[1:]).endswith(resume):
                lost, rest, resume = False, rest.partition(resume.encode())[2], ""
        self.written = self.vocabulary.decode(sequence.tokens[1:])
        return CollectedReply().add(sequence.events)
