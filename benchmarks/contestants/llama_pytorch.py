"""The same Llama under torch.compile, with FlexAttention for the documents and fused AdamW."""

import functools

import torch
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils import _pytree

from benchmarks import llama


def attention_for(segments: torch.Tensor, flex: bool):
    """FlexAttention has no backward pass on a CPU."""

    def sees(row, head, query, key):
        return (query >= key) & (segments[row, query] == segments[row, key])

    rows, length = segments.shape
    if flex:
        make_mask = torch.compile(create_block_mask) if segments.is_cuda else create_block_mask
        mask = make_mask(sees, rows, None, length, length, segments.device)
        return functools.partial(flex_attention, block_mask=mask)
    mask = (segments[:, None, :, None] == segments[:, None, None]).tril()
    return functools.partial(functional.scaled_dot_product_attention, attn_mask=mask)


def _block(x, own, scales, cos, sin, attend):
    def rotated(x):
        first, second = x.float().chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    qkv = _norm(x, scales[0]) @ own["qkv"].to(x.dtype)
    q, k, v = qkv.unflatten(-1, (3, -1, 2 * cos.shape[-1])).unbind(2)
    y = attend(*(part.transpose(1, 2) for part in (rotated(q), rotated(k), v)))
    x = x + y.transpose(1, 2).flatten(2) @ own["o"].to(x.dtype)
    y = _norm(x, scales[1])
    hidden = functional.silu(y @ own["wi"].to(x.dtype)) * (y @ own["wi_linear"].to(x.dtype))
    return x + hidden @ own["wo"].to(x.dtype)


def _norm(x, scale):
    return functional.rms_norm(x.float(), scale.shape, scale, llama.NORM_EPSILON).to(x.dtype)


def _loss(x, scale, table, targets):
    logits = functional.linear(_norm(x, scale), table.to(x.dtype))
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten().long())


def make(workload: str):
    model, on_gpu = llama.LLAMAS[workload], torch.cuda.is_available()
    tensor = functools.partial(torch.tensor, device="cuda" if on_gpu else "cpu")
    tree = model.peer_weights()
    tree["norms"] = list(tree["norms"])
    weights = _pytree.tree_map(lambda x: tensor(x, requires_grad=True), tree)
    batch = {name: tensor(x) for name, x in model.peer_features().items()}
    attend = attention_for(batch["segmentation"], flex=on_gpu)
    parameters = _pytree.tree_leaves(weights)
    groups = [
        {"params": [x for x in parameters if x.ndim > 1], "weight_decay": llama.WEIGHT_DECAY},
        {"params": weights["norms"], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(
        groups, llama.LEARNING_RATE, llama.BETAS, llama.EPSILON, fused=True
    )
    # Block by block, as torchtitan compiles.
    block, loss_of = (torch.compile(f, disable=not on_gpu) for f in (_block, _loss))

    def step():
        x = functional.embedding(batch["ids"], weights["table"]).to(getattr(torch, model.dtype))
        cos, sin = batch["angles"].cos(), batch["angles"].sin()
        for index, own in enumerate(weights["blocks"]):
            x = block(x, own, weights["norms"][2 * index :][:2], cos, sin, attend)
        loss = loss_of(x, weights["norms"][-1], weights["table"], batch["targets"])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, llama.CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss.item(), "peak": torch.cuda.max_memory_allocated() if on_gpu else 0}

    return step
