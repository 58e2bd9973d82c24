"""For real_libraries.py: 42 workloads from Liger-Kernel, FLA, cut-cross-entropy and triton_kernels, and a control."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DEVICE, DTYPE = "cuda", torch.bfloat16
BATCH, SEQ, OTHER_SEQ, DIM, HEADS, HEAD_DIM, VOCAB = 2, 256, 384, 512, 4, 64, 4096
EXPERTS = 8

Inputs = Callable[[int], Sequence[Tensor]]  # sequence length -> arguments


@dataclass(frozen=True)
class Workload:
    build: Callable[[], Callable[..., Any]]
    inputs: Inputs
    hidden: bool = False  # reaches a torch.compiler.disable
    bare: bool = False  # compile the callable alone, not between two other ops as in a model
    timed: bool = False
    grad: bool = True
    env: tuple[tuple[str, str], ...] = ()
    needs: str | None = None  # a package without which it is skipped


# Inputs


def rand(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def labels(*shape: int) -> Tensor:
    return torch.randint(VOCAB, shape, device=DEVICE)


def states(count: int) -> Inputs:
    return lambda t: [rand(BATCH, t, DIM) for _ in range(count)]


def heads(count: int) -> Inputs:
    return lambda t: [rand(BATCH, t, HEADS, HEAD_DIM) for _ in range(count)]


def logits(t: int) -> list[Tensor]:
    return [rand(t, VOCAB), labels(t)]


def two_logits(t: int) -> list[Tensor]:
    return [rand(t, VOCAB).float(), rand(t, VOCAB).float()]


def lm_head(t: int) -> list[Tensor]:
    return [rand(t, DIM), rand(VOCAB, DIM) * 0.05, labels(t)]


def rope_inputs(t: int) -> list[Tensor]:
    return [*heads(2)(t), rand(1, t, HEAD_DIM), rand(1, t, HEAD_DIM)]


def gla_inputs(t: int) -> list[Tensor]:
    return [*heads(3)(t), F.logsigmoid(rand(BATCH, t, HEADS, HEAD_DIM))]


def delta_inputs(t: int) -> list[Tensor]:
    q, k, v = heads(3)(t)
    return [q, F.normalize(k, dim=-1), v, rand(BATCH, t, HEADS).sigmoid()]


def packed_inputs(t: int) -> list[Tensor]:
    return [rand(1, t, HEADS), torch.tensor([0, 100, t], device=DEVICE, dtype=torch.int32)]


def lower_triangles(t: int) -> list[Tensor]:
    blocks = (rand(BATCH, HEADS, t // 64, 64, 64).float() * 0.05).tril(-1)
    return [blocks.flatten(2, 3).transpose(1, 2).contiguous()]


def wide_states(t: int) -> list[Tensor]:
    return [rand(4, 4 * t, 2048)]


def tokens(t: int) -> list[Tensor]:
    return [labels(4, 4 * t)]


def rows(t: int) -> list[Tensor]:
    return [rand(t, DIM)]


def matrices(t: int) -> list[Tensor]:
    return [rand(t, DIM), rand(DIM, DIM) * 0.05, rand(DIM).float()]


def expert_inputs(t: int) -> list[Tensor]:
    return [rand(t, DIM), rand(t, EXPERTS), rand(EXPERTS, DIM, 2 * DIM) * 0.05, rand(EXPERTS, DIM, DIM) * 0.05]


def masked_rows(t: int) -> list[Tensor]:
    indices, masks = torch.randint(32, (t, 4), device=DEVICE), torch.randint(2**31, (t, 1), device=DEVICE)
    return [rand(t, 4), indices.int(), masks.int()]


# Workloads. Each imports its own library only.


def load(path: str) -> Any:
    module, name = path.replace("liger.", "liger_kernel.transformers.").rsplit(".", 1)
    return getattr(importlib.import_module(module), name)


class Call(nn.Module):
    """Calls `how(op, *inputs)`, and owns the parameters of `op` if it has any."""

    def __init__(self, op: Any, how: Callable[..., Any]) -> None:
        super().__init__()
        self.op, self.how = op, how

    def forward(self, *inputs: Tensor) -> Any:
        return self.how(self.op, *inputs)


def direct(op: Any, *inputs: Tensor) -> Any:
    return op(*inputs)


def function(path: str, how: Callable[..., Any] = direct) -> Callable[[], nn.Module]:
    return lambda: Call(load(path), how)


def module(path: str, *args: Any, how: Callable[..., Any] = direct) -> Callable[[], nn.Module]:
    return lambda: Call(load(path)(*args), how)


MLP_CONFIG = SimpleNamespace(hidden_size=2048, intermediate_size=5632, hidden_act="silu")


def llama(liger: bool, **patches: bool) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    if liger:
        load("liger.monkey_patch.apply_liger_kernel_to_llama")(**patches)
    config = LlamaConfig(**vars(MLP_CONFIG), num_hidden_layers=2, num_attention_heads=16, vocab_size=32000)
    with torch.device(DEVICE):
        model = LlamaForCausalLM(config)
    return Call(model, lambda m, ids: m(input_ids=ids, labels=ids, use_cache=False).loss)


def liger_block() -> nn.Module:
    norm, mlp = load("liger.rms_norm.LigerRMSNorm"), load("liger.swiglu.LigerSwiGLUMLP")
    layers = nn.Sequential(norm(2048), mlp(MLP_CONFIG))
    return Call(layers, lambda f, x: x + f(x))


class GLABlock(nn.Module):
    """Norm, short convolution, gated linear attention and a gated norm, all FLA's."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = load("fla.modules.RMSNorm")(DIM)
        self.conv = load("fla.modules.ShortConvolution")(DIM, 4)
        self.proj = nn.Linear(DIM, 5 * HEADS * HEAD_DIM)
        self.attend = load("fla.ops.gla.fused_recurrent_gla")
        self.gate = load("fla.modules.FusedRMSNormGated")(HEAD_DIM)
        self.out = nn.Linear(HEADS * HEAD_DIM, DIM)

    def forward(self, x: Tensor) -> Tensor:
        h = self.proj(self.conv(self.norm(x))[0])
        q, k, v, decay, gate = h.unflatten(-1, (5, HEADS, HEAD_DIM)).unbind(2)
        o = self.attend(q, k, v, F.logsigmoid(decay))[0]
        return x + self.out(self.gate(o, gate).flatten(2))


def rope(f: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return f(q.transpose(1, 2), k.transpose(1, 2), cos, sin)


def kl(f: Any, a: Tensor, b: Tensor) -> Any:
    return f(a.log_softmax(-1), b.detach().softmax(-1))


def jsd(f: Any, a: Tensor, b: Tensor) -> Any:
    return f(a.log_softmax(-1), b.detach().log_softmax(-1))


def ogs_matmul(is_persistent: bool) -> nn.Module:
    """The persistent kernel takes TMA descriptors."""
    load("triton_kernels.matmul_ogs.update_opt_flags_constraints")({"is_persistent": is_persistent})
    return Call(load("triton_kernels.matmul_ogs.matmul_ogs"), direct)


def mixture_of_experts() -> nn.Module:
    """Routing, a matmul that gathers and applies SwiGLU, and one that scatters."""
    ogs, topk = importlib.import_module("triton_kernels.matmul_ogs"), load("triton_kernels.topk.topk")
    ragged = load("triton_kernels.tensor.make_ragged_tensor_metadata")
    specs = ogs.FnSpecs("swiglu", load("triton_kernels.swiglu.swiglu_fn"), ("alpha", "limit"), reduction_n=2)
    activation = ogs.FusedActivation(specs, (1.702, 7.0))

    def layer(x: Tensor, scores: Tensor, up: Tensor, down: Tensor) -> Tensor:
        chosen = topk(scores, 2)
        counts = chosen.mask_metadata.col_sum
        by_expert, by_token = chosen.mask_metadata.col_sorted_indx, chosen.mask_metadata.row_sorted_indx
        gates = chosen.vals.flatten()[by_expert]
        routing = ogs.RoutingData(gates, counts, EXPERTS, 2, ragged(counts, len(by_token)))
        gather, scatter = ogs.GatherIndx(by_expert, by_token), ogs.ScatterIndx(by_token, by_expert)
        hidden = ogs.matmul_ogs(x, up, None, routing, gather, fused_activation=activation)
        return ogs.matmul_ogs(hidden, down, None, routing, scatter_indx=scatter, gammas=gates)

    return Call(layer, direct)


def routed(topk: Any, scores: Tensor) -> Any:
    chosen = topk(scores, 4)
    return chosen.vals, chosen.indx, chosen.mask_metadata.col_sum


def clamped_swiglu() -> nn.Module:
    config = load("triton_kernels.swiglu.PrecisionConfig")
    return Call(load("triton_kernels.swiglu.swiglu"), lambda f, x: f(x, 1.702, config(limit=7.0)))


def mxfp4_round_trip() -> nn.Module:
    def there_and_back(mxfp: Any, x: Tensor) -> Any:
        packed, scale = mxfp.downcast_to_mxfp(x, torch.uint8, axis=1)
        return packed, scale, mxfp.upcast_from_mxfp(packed, scale, DTYPE, axis=1)

    return Call(importlib.import_module("triton_kernels.numerics_details.mxfp"), there_and_back)


W, LF = Workload, "liger.functional.liger_"
MODEL: dict[str, Any] = {"bare": True, "timed": True}
OPENAI: dict[str, Any] = {"grad": False, "needs": "triton_kernels"}
WORKLOADS: dict[str, Workload] = {  # slowest first
    "llama_liger": W(lambda: llama(True), tokens, hidden=True, **MODEL),
    "llama_liger_norm_mlp": W(lambda: llama(True, rope=False, fused_linear_cross_entropy=False), tokens, **MODEL),
    "llama_no_triton": W(lambda: llama(False), tokens, **MODEL),
    "fla_gla_block": W(GLABlock, states(1), hidden=True, **MODEL),
    "openai_moe": W(mixture_of_experts, expert_inputs, **OPENAI),
    "openai_matmul_tma": W(lambda: ogs_matmul(True), matrices, **OPENAI),
    "openai_matmul": W(lambda: ogs_matmul(False), matrices, **OPENAI),
    "fla_chunk_gla": W(function("fla.ops.gla.chunk_gla"), gla_inputs, hidden=True),
    "fla_chunk_delta_rule": W(function("fla.ops.delta_rule.chunk_delta_rule"), delta_inputs, hidden=True),
    "fla_parallel_attn": W(function("fla.ops.attn.parallel_attn"), heads(3), hidden=True),
    "fla_recurrent_gla": W(function("fla.ops.gla.fused_recurrent_gla"), gla_inputs),
    "fla_recurrent_hgrn": W(
        function("fla.ops.hgrn.fused_recurrent_hgrn", lambda f, x, g: f(x, F.logsigmoid(g))), states(2), hidden=True
    ),
    "fla_solve_tril_tma": W(
        function("fla.ops.utils.solve_tril"), lower_triangles, hidden=True, grad=False, env=(("FLA_USE_TMA", "1"),)
    ),
    "fla_short_conv": W(module("fla.modules.ShortConvolution", DIM, 4), states(1), hidden=True),
    "fla_layer_norm": W(module("fla.modules.LayerNorm", DIM), states(1), hidden=True),
    "fla_gated_rms_norm": W(module("fla.modules.FusedRMSNormGated", DIM), states(2), hidden=True),
    "fla_l2norm": W(module("fla.modules.L2Norm"), heads(1), hidden=True),
    "fla_rotary": W(module("fla.modules.RotaryEmbedding", HEAD_DIM), heads(2), hidden=True),
    "fla_swiglu_mlp": W(module("fla.modules.GatedMLP", DIM), states(1), hidden=True),
    "fla_cross_entropy": W(module("fla.modules.FusedCrossEntropyLoss"), logits, hidden=True),
    "fla_cumsum_packed": W(
        function("fla.ops.utils.chunk_local_cumsum", lambda f, g, cu: f(g, 64, cu_seqlens=cu)),
        packed_inputs,
        hidden=True,
        grad=False,
    ),
    "cce_linear_ce": W(function("cut_cross_entropy.linear_cross_entropy"), lm_head),
    "liger_mlp_tma": W(module("liger.mlp.LigerMLP", MLP_CONFIG), wide_states, **MODEL),
    "liger_block": W(liger_block, wide_states, **MODEL),
    "liger_fused_linear_ce": W(function(LF + "fused_linear_cross_entropy"), lm_head, hidden=True),
    "liger_cross_entropy": W(module("liger.cross_entropy.LigerCrossEntropyLoss"), logits, hidden=True),
    "liger_jsd": W(module("liger.jsd.LigerJSD", how=jsd), two_logits, hidden=True),
    "liger_rope": W(function("liger.rope.liger_rotary_pos_emb", rope), rope_inputs, hidden=True),
    "liger_kl_div": W(module("liger.kl_div.LigerKLDIVLoss", how=kl), two_logits),
    "liger_rms_norm": W(module("liger.rms_norm.LigerRMSNorm", DIM), states(1)),
    "liger_rms_norm_bare": W(module("liger.rms_norm.LigerRMSNorm", DIM), states(1), bare=True),
    "liger_add_rms_norm": W(module("liger.fused_add_rms_norm.LigerFusedAddRMSNorm", DIM), states(2)),
    "liger_layer_norm": W(module("liger.layer_norm.LigerLayerNorm", DIM), states(1), hidden=True),
    "liger_group_norm": W(module("liger.group_norm.LigerGroupNorm", 32, 4), lambda t: [rand(BATCH, 32, t)]),
    "liger_dyt": W(module("liger.dyt.LigerDyT", DIM), states(1)),
    "liger_swiglu": W(function(LF + "swiglu"), states(2)),
    "liger_swiglu_bare": W(function(LF + "swiglu"), states(2), bare=True),
    "liger_geglu": W(function(LF + "geglu"), states(2)),
    "liger_softmax": W(function(LF + "softmax"), states(1)),
    "openai_topk": W(function("triton_kernels.topk.topk", routed), lambda t: [rand(t, 32)], needs="triton_kernels"),
    "openai_swiglu": W(clamped_swiglu, rows, **OPENAI),
    "openai_mxfp4": W(mxfp4_round_trip, rows, **OPENAI),
    "openai_compaction": W(function("triton_kernels.compaction.compaction"), masked_rows, **OPENAI),
}
