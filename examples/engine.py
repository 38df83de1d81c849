"""A small inference engine on harken, timed beside transformers' `generate` with SDPA.

It has a paged cache, continuous batching, chunked prefill and speculation by prompt look-up. On a GPU every step is
the replay of a CUDA graph.

python examples/engine.py             # SmolLM2-135M-Instruct
python examples/engine.py --seeded    # the same shape with seeded weights; needs no network
"""

import argparse
import copy
import sys
import time
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import harken
from harken.integrations.transformers import REFUSED, configured_window

BATCHES = (1, 4, 16, 32)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEDED: dict[str, Any] = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SEEDED |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True, "initializer_range": 0.04}
QUESTIONS = [
    "Why is the sea salty?",
    "Correct the spelling: The ferry leaves the harbor at nine and retruns at noon, unless the fog is too thik.",
    "Write a Python function that returns the median of a list.",
    "Repeat this three times: the tide comes in and the tide goes out.",
]


@dataclass(eq=False)
class Request:
    tokens: list[int]  # The prompt, then what has been generated.
    prompt_length: int
    longest: int
    logits: list[Tensor] | None  # One row for each generated token, if asked for.
    pages: list[int] = field(default_factory=list)
    cached: int = 0

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_length :]


class Step:
    """A step's inputs, as views of one buffer: a graph reads fixed addresses, and one copy fills them all."""

    def __init__(self, rows: int, tokens: int, scored: int, width: int, longest: int, device: torch.device) -> None:
        sizes = [tokens, tokens, tokens, rows + 1, rows, scored, rows * width]
        self.buffer = torch.zeros(sum(sizes), dtype=torch.int64, device=device)
        parts = torch.split(self.buffer, sizes)
        self.tokens, self.positions, self.slots, self.starts, self.lengths, self.scored, table = parts
        self.table = table.view(rows, width)
        self.slots.fill_(-1)
        self.ends, self.longest = np.cumsum(sizes)[:-1], longest

    def fill(self, work: list[tuple[Request, list[int], int]], page_size: int) -> None:
        """Each request brings some tokens, and wants logits for so many of the last. The rest is padding."""
        host = np.zeros(len(self.buffer), np.int64)
        tokens, positions, slots, starts, lengths, scored, table = np.split(host, self.ends)
        table = table.reshape(self.table.shape)
        slots[:] = -1
        end = outputs = 0
        for row, (request, new, wanted) in enumerate(work):
            start, end = end, end + len(new)
            places = request.cached + np.arange(len(new))
            table[row, : len(request.pages)] = request.pages
            tokens[start:end], positions[start:end] = new, places
            slots[start:end] = table[row, places // page_size] * page_size + places % page_size
            starts[row + 1 :], lengths[row] = end, request.cached + len(new)
            scored[outputs : outputs + wanted] = range(end - wanted, end)
            outputs += wanted
        self.buffer.copy_(torch.from_numpy(host))


def paged_attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None,
    *, engine: "Engine", step: Step, **model: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """All of the engine's use of harken: store the step's keys and values, then attend over each request's pages."""
    if layer in engine.attended:
        raise ValueError(f"{type(layer).__name__} attends twice in a step, but has one cache")
    engine.attended.add(layer)
    biased = attention_mask is not None or any(model.get(name) is not None for name in REFUSED)
    if biased or not model.get("is_causal", getattr(layer, "is_causal", True)):
        raise ValueError(f"{type(layer).__name__} has a mask or bias of its own, or is not causal")
    window = model.get("sliding_window") or configured_window(layer) or 0
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))  # From [1, heads, tokens, size].
    if layer not in engine.caches:
        engine.caches[layer] = [x.new_empty(engine.pages, engine.page_size, *x.shape[1:]) for x in (k, v)]
    k_cache, v_cache = engine.caches[layer]
    harken.reshape_and_cache_flash(k, v, k_cache, v_cache, step.slots)
    options = {"softmax_scale": model.get("scaling"), "softcap": model.get("softcap") or 0.0, "causal": True}
    options |= {"window_size": (window - 1, -1), "learnable_sink": model.get("s_aux")}
    options |= {"block_table": step.table, "seqused_k": step.lengths}
    out = harken.flash_attn_varlen_func(q, k_cache, v_cache, step.starts, None, step.longest, engine.context, **options)
    return out[None], None


AttentionInterface.register("engine", paged_attention)


def look_up(tokens: list[int], count: int) -> list[int]:
    """Guesses what comes next: what followed the last three tokens, or else the last two, when they last occurred."""
    text = np.array(tokens, np.int32).tobytes()  # Searching bytes is far faster than searching a list.
    for size in (3, 2):
        end = len(text) - 4
        while (found := text.rfind(text[-4 * size :], 0, end)) > 0 and found % 4:
            end = found + 4 * size - 1
        if found >= 0:
            return tokens[found // 4 + size :][:count]
    return []


class Engine:
    """Greedy decoding for a transformers model. A step takes up to `chunk` prompt tokens, and `draft` guesses from
    each decoding request. `padded` runs the CPU on the fixed shapes that a GPU always uses."""

    def __init__(
        self, model: Any, *, pages: int = 1024, page_size: int = 16, context: int = 1024, chunk: int = 256,
        draft: int = 3, stop: Collection[int] = (), padded: bool = False,
    ) -> None:  # fmt: skip
        if min(pages, page_size, context, chunk) < 1 or draft < 0:
            raise ValueError("pages, page_size, context and chunk must be positive, and draft must not be negative")
        kinds = set(getattr(model.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        decoder = model.can_generate() and model.is_backend_compatible() and not model.config.is_encoder_decoder
        if kinds or not decoder:
            raise ValueError(f"{type(model).__name__} is not a decoder of full or sliding attention layers alone")
        self.model, self.pages, self.page_size = model.eval(), pages, page_size
        self.chunk, self.draft, self.stop = chunk, draft, stop
        self.context = min(context, pages * page_size, model.config.max_position_embeddings)
        self.width = -(-self.context // page_size)
        self.caches: dict[torch.nn.Module, list[Tensor]] = {}
        self.attended: set[torch.nn.Module] = set()  # The layers that this step has been through.
        self.free = list(range(pages))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.counts: Counter[str] = Counter()

        # Each batch size has a narrow shape for decoding and a wide one with room for a chunk: every step fits one.
        self.shapes: list[Step] = []
        self.graphs: dict[Step, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        if padded or model.device.type == "cuda":
            for rows in BATCHES:
                scored = rows * (1 + draft)
                for tokens, longest in (scored, 1 + draft), (scored + chunk, max(chunk, 1 + draft)):
                    self.shapes.append(Step(rows, tokens, scored, self.width, longest, model.device))
        if model.device.type == "cuda":
            with torch.cuda.device(model.device):
                self.capture()

    def capture(self) -> None:
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
        stream.wait_stream(torch.cuda.current_stream())
        for step in reversed(self.shapes):  # The largest first, so that the others reuse its memory.
            with torch.cuda.stream(stream):
                self.forward(step)  # All padding. It allocates the cache and loads the kernels, which a graph cannot.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, stream=stream):
                self.graphs[step] = graph, self.forward(step)

    @torch.no_grad()
    def forward(self, step: Step) -> Tensor:
        inputs = {"input_ids": step.tokens[None], "position_ids": step.positions[None], "logits_to_keep": step.scored}
        self.attended.clear()
        config = self.model.config
        before, config._attn_implementation = config._attn_implementation, "engine"
        try:
            logits: Tensor = self.model(**inputs, use_cache=False, engine=self, step=step).logits
        finally:
            config._attn_implementation = before
        return logits[0]

    def add(self, prompt: Sequence[int], new_tokens: int, keep_logits: bool = False) -> Request:
        """Queues a request, which joins the batch as soon as there is room."""
        if len(prompt) == 0 or new_tokens < 1:
            raise ValueError("a request needs at least one prompt token and one new token")
        if len(prompt) + new_tokens > self.context:
            raise ValueError(f"{len(prompt)} prompt and {new_tokens} new tokens exceed the context of {self.context}")
        if min(prompt) < 0 or max(prompt) >= self.model.config.vocab_size:
            raise ValueError(f"the prompt has a token outside the vocabulary of {self.model.config.vocab_size}")
        self.waiting.append(Request(list(prompt), len(prompt), len(prompt) + new_tokens, [] if keep_logits else None))
        return self.waiting[-1]

    def schedule(self) -> list[tuple[Request, list[int], int]]:
        while self.waiting and len(self.running) < BATCHES[-1]:
            # A request takes all its pages at once, so none has to be evicted half way.
            needed = -(-self.waiting[0].longest // self.page_size)
            if needed > len(self.free):
                break
            self.running.append(self.waiting.popleft())
            self.running[-1].pages = [self.free.pop() for _ in range(needed)]
        work, budget = [], self.chunk
        for request in self.running:
            if request.cached >= request.prompt_length:
                room = min(self.draft, request.longest - len(request.tokens) - 1)
                new = request.tokens[-1:] + (look_up(request.tokens, room) if room else [])
                work.append((request, new, len(new)))
            elif budget:
                new = request.tokens[request.cached : request.cached + budget]
                work.append((request, new, int(request.cached + len(new) == request.prompt_length)))
                budget -= len(new)
        return work

    def step(self) -> None:
        work = self.schedule()
        if not work:
            return
        sizes = [len(new) for _, new, _ in work]
        if self.shapes:
            step = next(s for s in self.shapes if len(s.lengths) >= len(work) and len(s.tokens) >= sum(sizes))
        else:
            scored = sum(wanted for *_, wanted in work)
            step = Step(len(work), sum(sizes), scored, self.width, max(sizes), self.model.device)
        step.fill(work, self.page_size)
        if self.graphs:
            graph, logits = self.graphs[step]
            graph.replay()
        else:
            logits = self.forward(step)
        best, row = logits.argmax(-1).tolist(), 0
        for request, new, wanted in work:
            self.accept(request, new, best[row : row + wanted], logits[row : row + wanted])
            row += wanted
        self.counts["steps"] += 1

    def accept(self, request: Request, new: list[int], best: list[int], logits: Tensor) -> None:
        """Keeps the model's tokens up to the first that was guessed wrongly. Later steps overwrite the others' keys."""
        guesses = new[1:] if request.cached >= request.prompt_length else []
        request.cached += len(new) - len(guesses)
        self.counts["guessed"] += len(guesses)
        for index, token in enumerate(best):
            request.tokens.append(token)
            if request.logits is not None:
                request.logits.append(logits[index].clone())
            if token in self.stop or len(request.tokens) == request.longest:
                self.running.remove(request)
                self.free += request.pages
                return
            if guesses[index : index + 1] != [token]:
                return
            request.cached += 1
            self.counts["accepted"] += 1

    def generate(self, prompts: Sequence[Sequence[int]], new_tokens: int, keep_logits: bool = False) -> list[Request]:
        requests = [self.add(prompt, new_tokens, keep_logits) for prompt in prompts]
        while self.waiting or self.running:
            self.step()
        return requests


def generate_plainly(model: Any, prompts: list[list[int]], new_tokens: int, stop: list[int]) -> list[list[int]]:
    """transformers' own `generate`, on one left-padded batch."""
    longest = max(map(len, prompts))
    tokens = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device)
    options = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": stop or None, "pad_token_id": 0}
    rows = model.generate(tokens.clamp(0), attention_mask=(tokens >= 0).long(), max_new_tokens=new_tokens, **options)
    rows = rows[:, longest:].tolist()
    return [row[: next((i + 1 for i, token in enumerate(row) if token in stop), None)] for row in rows]


@torch.no_grad()
def logit_errors(model: Any, requests: list[Request]) -> tuple[float, float]:
    """The worst relative error of a row of logits, against transformers in float32: the engine's and the model's."""
    exact = model if model.dtype == torch.float32 else copy.deepcopy(model).float()
    longest, errors = max(len(request.tokens) for request in requests), []
    for request in requests:
        # All at one length, as SDPA may plan a kernel for each.
        tokens = torch.tensor([request.tokens + [0] * (longest - len(request.tokens))], device=model.device)
        scored = torch.arange(request.prompt_length - 1, len(request.tokens) - 1, device=model.device)
        truth = exact(tokens, logits_to_keep=scored).logits[0]
        theirs = truth if model is exact else model(tokens, logits_to_keep=scored).logits[0]
        both = torch.stack([torch.stack(request.logits or []), theirs])
        errors.append(((both - truth).norm(dim=-1) / truth.norm(dim=-1)).amax(1))
    ours, own = torch.stack(errors).amax(0).tolist()
    return ours, own


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    weights.add_argument("--seeded", action="store_true", help="use seeded weights and prompts")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--draft", type=int, default=3, help="guesses for each request and step; 0 turns them off")
    args = parser.parse_args(arguments)
    if min(args.requests, args.new_tokens) < 1 or args.draft < 0:
        parser.error("--requests and --new-tokens must be positive, and --draft must not be negative")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch sees no GPU")

    options = {"dtype": torch.bfloat16 if args.device == "cuda" else torch.float32, "attn_implementation": "sdpa"}
    if args.seeded:
        torch.manual_seed(0)
        config = LlamaConfig(**SEEDED, eos_token_id=None)
        model, stop = AutoModelForCausalLM.from_config(config, **options), []  # type: ignore[no-untyped-call]
        prompts = [torch.randint(model.config.vocab_size, (16 + 37 * i % 200,)).tolist() for i in range(args.requests)]
    else:
        try:
            model = AutoModelForCausalLM.from_pretrained(args.model, use_kernels=False, **options)
        except (OSError, ValueError) as failure:
            parser.error(f"cannot load {args.model}: {str(failure).splitlines()[0]}")
        tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
        texts = [QUESTIONS[i % len(QUESTIONS)] for i in range(args.requests)]
        if tokenizer.chat_template:
            chats = [[{"role": "user", "content": text}] for text in texts]
            texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        prompts, stop = tokenizer(texts, add_special_tokens=False).input_ids, [tokenizer.eos_token_id]
    context = max(map(len, prompts)) + args.new_tokens
    try:
        pages = min(args.requests, BATCHES[-1]) * -(-context // 16)
        engine = Engine(model.to(args.device), pages=pages, context=context, draft=args.draft, stop=stop)
        error, own_error = logit_errors(model, engine.generate(prompts, args.new_tokens, keep_logits=True))
    except ValueError as refusal:
        parser.error(str(refusal))
    generate_plainly(model, prompts, args.new_tokens, stop)  # Now both have met every shape.
    engine.counts.clear()

    start = time.perf_counter()
    ours = [request.output for request in engine.generate(prompts, args.new_tokens)]
    middle = time.perf_counter()
    theirs = generate_plainly(model, prompts, args.new_tokens, stop)
    end = time.perf_counter()
    same, counts = sum(a == b for a, b in zip(ours, theirs, strict=True)), engine.counts
    print(f"engine         {sum(map(len, ours)) / (middle - start):9.1f} tokens/s")
    print(f"generate, SDPA {sum(map(len, theirs)) / (end - middle):9.1f} tokens/s")
    print(f"{counts['steps']} steps accepted {counts['accepted']} of {counts['guessed']} guesses.")
    print(f"{same} of {len(prompts)} requests have the same tokens.")
    print(f"Against SDPA in float32, the engine's logits are off by {error:.1e} and the model's by {own_error:.1e}.")
    # In bfloat16 rounding decides near ties, so only the logits can be held to account.
    return int(not (error <= 2 * own_error if args.device == "cuda" else same == len(prompts)))


if __name__ == "__main__":
    sys.exit(main())
