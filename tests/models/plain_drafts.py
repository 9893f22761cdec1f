"""Both drafts in plain float32 PyTorch, fed by transformers' target. No op of ours takes part."""

import torch
from torch.nn import functional

from tests.agreement import oracle
from vllm_dsv4_rocm.checkpoint.files import read_json
from vllm_dsv4_rocm.toolkit.evaluation.oracle import plain_tensors

EPS = 1e-6


def rms(x):
    return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt()


def turn(x, positions):
    """RoPE on [tokens, heads, 512], as complex numbers."""
    angles = positions[:, None, None] * 10000 ** -(torch.arange(32) / 32)
    pairs = torch.view_as_complex(x[..., 448:].unflatten(-1, (32, 2)).contiguous())
    return torch.cat(
        (x[..., :448], torch.view_as_real(pairs * (1j * angles).exp()).flatten(-2)), -1
    )


class Stage:
    """The tensors under one prefix."""

    def __init__(self, folder, prefix):
        self.config, self.all = read_json(folder / "config.json"), plain_tensors(folder)
        self.prefix = prefix

    def __getitem__(self, name):
        return self.all[self.prefix + name]

    def times(self, name, x):
        return x @ self[f"{name}.weight"].T

    def norm(self, name, x):
        return rms(x) * self[f"{name}.weight"]

    def keys(self, x, positions):
        kv = self.norm("attn.kv_norm", self.times("attn.wkv", x))
        return turn(kv[:, None], positions)[:, 0]

    def attend(self, x, positions, keys, visible):
        q = self.times("attn.wq_b", self.norm("attn.q_norm", self.times("attn.wq_a", x)))
        q = turn(rms(q.unflatten(1, (-1, 512))), positions)
        shares = (q @ keys.T / 512**0.5).exp() * visible[:, None]
        shares /= shares.sum(2, keepdim=True) + self["attn.attn_sink"].exp()[:, None]
        groups = self.config["o_groups"]
        heads = turn(shares @ keys, -positions).flatten(1).chunk(groups, 1)
        low = [o @ w.T for o, w in zip(heads, self["attn.wo_a.weight"].chunk(groups), strict=True)]
        return self.times("attn.wo_b", torch.cat(low, 1))

    def expert(self, name, x):
        limit = self.config["swiglu_limit"]
        gate = functional.silu(self.times(f"{name}.w1", x).clamp(max=limit))
        return self.times(f"{name}.w2", gate * self.times(f"{name}.w3", x).clamp(-limit, limit))

    def moe(self, x):
        scores = functional.softplus(self.times("ffn.gate", x)).sqrt()
        ids = (scores + self["ffn.gate.bias"]).topk(self.config["num_experts_per_tok"]).indices
        weights = scores * torch.zeros_like(scores).scatter(1, ids, 1)
        weights *= self.config["routed_scaling_factor"] / weights.sum(1, keepdim=True)
        routed = (w[:, None] * self.expert(f"ffn.experts.{i}", x) for i, w in enumerate(weights.T))
        return self.expert("ffn.shared_experts", x) + sum(routed)

    def _logits(self, name, streams):
        sizes = [4, 4, 16][: len(self[f"{name}_scale"])]
        scales = self[f"{name}_scale"].repeat_interleave(torch.tensor(sizes))
        flat = rms(streams.flatten(1)) @ self[f"{name}_fn"].T
        return (flat * scales + self[f"{name}_base"]).split(sizes, 1)

    def _reduce(self, logits, streams):
        return ((logits.sigmoid() + EPS)[:, :, None] * streams).sum(1)

    def around(self, part, sublayer, streams):
        pre, post, matrix = self._logits(f"hc_{part}", streams)
        matrix = matrix.view(-1, 4, 4).softmax(2) + EPS
        for step in range(39):
            matrix = matrix / (matrix.sum(1 + step % 2, keepdim=True) + EPS)
        y = sublayer(self.norm(f"{part}_norm", self._reduce(pre, streams)))
        return 2 * post.sigmoid()[:, :, None] * y[:, None] + matrix.mT @ streams

    def layer(self, streams, positions, context, visible):
        def attention(x):
            return self.attend(x, positions, torch.cat((context, self.keys(x, positions))), visible)

        return self.around("ffn", self.moe, self.around("attn", attention, streams))

    def head(self, streams):
        x = self._reduce(*self._logits("hc_head", streams), streams)
        return self.norm("norm", x) @ self.all["head.weight"].T


def target_streams(folder, tokens):
    """The four streams after each layer."""
    model, seen = oracle(folder).model, []
    hooks = [
        layer.register_forward_hook(lambda _, __, streams: seen.append(streams[0]))
        for layer in model.model.layers
    ]
    oracle(folder).logprobs(tokens)
    for hook in hooks:
        hook.remove()
    return [streams.clone() for streams in seen]


def mtp(folder, tokens):
    """The logits of the token after `tokens`, the last of which the target has not yet read."""
    stage, positions = Stage(folder, "mtp.0."), torch.arange(len(tokens) - 1)
    embedded = stage.all["embed.weight"][tokens[1:]] * (positions > 0)[:, None]
    streams = stage.times("h_proj", stage.norm("hnorm", target_streams(folder, tokens[:-1])[-1]))
    streams += stage.times("e_proj", stage.norm("enorm", embedded))[:, None]
    age = positions[:, None] - positions
    visible = (age >= 0) & (age < 128)
    return stage.head(stage.layer(streams, positions, torch.empty(0, 512), visible))[-1:]


def dspark(folder, tokens, count):
    """The logits of the `count` tokens after `tokens`, before the Markov head's bias."""
    stages = [Stage(folder, f"mtp.{i}.") for i in range(3)]
    first, known = stages[0], len(tokens) - 1
    taps = target_streams(folder, tokens[:-1])
    taps = torch.cat([taps[i].mean(1) for i in first.config["dspark_target_layer_ids"]], 1)
    context = first.norm("main_norm", first.times("main_proj", taps))[-128:]
    block = [tokens[-1], *[first.config["dspark_noise_token_id"]] * (count - 1)]
    streams = first.all["embed.weight"][block][:, None].repeat(1, 4, 1)
    for stage in stages:
        keys = stage.keys(context, torch.arange(known)[-128:])
        streams = stage.layer(streams, known + torch.arange(count), keys, torch.ones(1, 1))
    return stages[-1].head(streams)


def markov_bias(folder, previous):
    last = Stage(folder, "mtp.2.markov_head.")
    return last.times("markov_w2", last["markov_w1.weight"][previous])
