"""What a model computes in f32, and how far rounding moves that."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from models import FIRST_PLAIN_TOKEN
from safetensors.torch import save_file
from torch.overrides import TorchFunctionMode

LENGTH, PROMPT, GREEDY = 32, 12, 28
HEADROOM = 3


def load(folder: Path) -> Any:
    """The model in f32. A weight that the folder lacks would be random, so it is an error."""
    old = transformers.__version__.startswith("4.")
    options = {"torch_dtype": torch.float32} if old else {"dtype": torch.float32, "experts_implementation": "eager"}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    if report["missing_keys"]:
        raise RuntimeError(f"{folder} lacks {report['missing_keys']}")
    return model.eval()


def to_bf16(x: torch.Tensor) -> torch.Tensor:
    """A small jitter makes each run round differently."""
    return (x * (1 + 1e-3 * torch.randn_like(x))).bfloat16().float()


def to_int8(x: torch.Tensor) -> torch.Tensor:
    if x.shape[-1] % 32:  # an adapter's rank, which no quantized matrix has as its width
        return to_bf16(x)
    groups = to_bf16(x).unflatten(-1, (-1, 256 if x.shape[-1] % 256 == 0 else 32))
    step = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return ((groups / step).round() * step).flatten(-2)


class Rounding(TorchFunctionMode):
    """Rounds matmul and attention inputs as a fast executor may."""

    def __init__(self, round_input: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.round_input = round_input

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            args = (self.round_input(args[0]), args[1].bfloat16().float(), *args[2:])
        elif func is torch.addmm:
            args = (args[0], to_bf16(args[1]), *args[2:])
        elif func is F.scaled_dot_product_attention:
            args = (*map(to_bf16, args[:3]), *args[3:])
        elif func in (torch.matmul, torch.Tensor.matmul):  # gpt-oss's experts, and its attention, which has sinks
            round_input = self.round_input if args[1].ndim == 2 else to_bf16
            args = (round_input(args[0]), to_bf16(args[1]))
        return func(*args, **(kwargs or {}))


class ClosestCall(TorchFunctionMode):
    """For the last row of each sequence, the smallest relative gap by which any top-k was decided, or 1 if there was none."""

    def __init__(self, batch: int, length: int) -> None:
        super().__init__()
        self.rows = (batch, length)
        self.gap = torch.ones(batch)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, torch.Tensor.topk):
            k = result[0].shape[-1]
            ranked = args[0].reshape(*self.rows, -1)[:, -1].sort(descending=True).values
            gap = (ranked[:, k - 1] - ranked[:, k]) / ranked.abs().amax(1)
            self.gap = torch.minimum(self.gap, gap.clamp_max(0.99))
        return result


def logits_of(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens[None], use_cache=False).logits[0]


def last_logits(model: Any, batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each sequence's last logits, and the closest call on the way to them."""
    with ClosestCall(*batch.shape) as calls:
        logits = model(batch, use_cache=False, logits_to_keep=1).logits[:, -1]
    return logits, calls.gap


def plain_tokens(model: Any, *shape: int) -> torch.Tensor:
    return torch.randint(FIRST_PLAIN_TOKEN, model.config.get_text_config().vocab_size, shape)


def choose_tokens(model: Any, length: int, routes: bool) -> torch.Tensor:
    """Random tokens on which no router is near a tie."""
    tokens = plain_tokens(model, length)
    if routes:
        for at in range(length):
            tries = torch.cat([tokens[:at].expand(8, -1), plain_tokens(model, 8, 1)], 1)
            _, gaps = last_logits(model, tries)
            tokens[at] = tries[gaps.argmax(), -1]
    return tokens


def choose_greedy(model: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """A prompt whose greedy continuation is varied, has no special token and is decided by clear margins."""
    for _ in range(20):
        tokens = plain_tokens(model, 24, PROMPT)
        margin = torch.full((24,), 9.0)
        for _ in range(GREEDY):
            logits, gap = last_logits(model, tokens)
            best = logits.topk(2)
            margin = torch.minimum(margin, best.values[:, 0] - best.values[:, 1]) * (gap > 1e-4)
            tokens = torch.cat([tokens, best.indices[:, :1]], 1)
        margin *= torch.tensor([row.min() >= FIRST_PLAIN_TOKEN and len(row[PROMPT:].unique()) >= GREEDY // 3 for row in tokens])
        if margin.max() > 5e-3:
            winner = tokens[margin.argmax()]
            return winner[:PROMPT], winner[PROMPT:]
    raise RuntimeError("no prompt gives a clear greedy continuation")


def limit(model: Any, tokens: torch.Tensor, exact: torch.Tensor, round_input: Callable[[torch.Tensor], torch.Tensor]) -> str:
    """HEADROOM times the error of the median row and of the worst row, each the middle of five rounded runs."""
    runs = []
    for _ in range(5):
        with Rounding(round_input):
            rounded = logits_of(model, tokens)
        errors = (rounded - exact).norm(dim=1) / exact.norm(dim=1)
        runs.append([errors.median(), errors.max()])
    return ",".join(f"{HEADROOM * error:.3f}" for error in torch.tensor(runs).median(0).values)


@torch.no_grad()
def record(file: Path, model: Any, quantized: bool, length: int = LENGTH, **notes: str) -> None:
    _, gap = last_logits(model, plain_tokens(model, 1, PROMPT))
    routes = bool(gap < 1)
    tokens = choose_tokens(model, length, routes)
    logits = logits_of(model, tokens)
    prompt, greedy = choose_greedy(model)
    notes["top_k"] = str(routes)
    notes["limit.bf16"] = limit(model, tokens, logits, to_bf16)
    if quantized:
        notes["limit.int8"] = limit(model, tokens, logits, to_int8)
    golden = {"tokens": tokens, "logits": logits, "prompt": prompt, "greedy": greedy}
    save_file({name: tensor.clone().contiguous() for name, tensor in golden.items()}, file, notes)
    print(file.parent.name, notes, flush=True)
