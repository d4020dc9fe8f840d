"""Training on documents that are longer than a step."""

import pytest
import torch

from sdm_ops.models import SDMHybridCache

from .tiny import of_every_kind, tokens


def in_steps(model, ids, sizes, state=None):
    logits = []
    for part in ids.split(sizes, 1):
        outputs = model(part, state=state, return_state=True)
        logits.append(outputs.logits)
        state = outputs.state
    return torch.cat(logits, 1), state


@pytest.mark.parametrize("window", [None, 1, 5])
@pytest.mark.parametrize("placement", ["replace", "beside"])
def test_steps_give_the_whole_and_rows_restart_alone(plain, window, placement):
    fields = dict(sliding_window=window, memory_placement=placement)
    model, ids, other = of_every_kind(**fields).train(), tokens(3, 30), tokens(1, 11, seed=1)
    logits, state = in_steps(model, ids[:, :19], [2, 1, 9, 7])
    whole = model(ids).logits
    torch.testing.assert_close(logits, whole[:, :19])

    mixed = torch.cat([ids[:1, 19:], other, ids[2:, 19:]])
    logits, after = in_steps(model, mixed, [2, 9], state.restarted([1]))
    expected = torch.cat([whole[:1, 19:], model(other).logits, whole[2:, 19:]])
    torch.testing.assert_close(logits, expected)
    assert after.lengths.tolist() == [30, 11, 30]
    torch.testing.assert_close(model(ids[:, 19:], state=state).logits, whole[:, 19:])


def test_two_halves_give_the_loss_of_the_whole(device):
    model, ids = of_every_kind(torch.float32).to(device).train(), tokens(2, 41).to(device)
    state, losses = None, []
    for part in ids.unfold(1, 21, 20).unbind(1):
        given = dict(labels=part[:, :-1], shift_labels=part[:, 1:].contiguous())
        outputs = model(part[:, :-1], **given, state=state, return_state=True)
        outputs.loss.backward()  # which would raise if it reached the earlier half
        state, losses = outputs.state, [*losses, outputs.loss]
    torch.testing.assert_close(sum(losses) / 2, model(ids, labels=ids).loss)


@pytest.mark.parametrize("way", ["eager", "checkpointed", "compiled"])
def test_a_restarted_row_has_the_gradients_of_a_new_one_whatever_it_held(way):
    model, ids = of_every_kind().train(), tokens(2, 12)

    def gradients(forward, **given):
        model.zero_grad()
        forward(ids, **given).logits[1].square().sum().backward()
        return [x.grad for x in model.parameters()]

    expected, earlier = gradients(model), torch.randn(2, 7, 64, dtype=torch.float64)
    state = model(inputs_embeds=earlier, return_state=True).state
    for tensors in state._tensors:
        for x in tensors:
            x[1] = torch.nan
    if way == "checkpointed":
        model.gradient_checkpointing_enable()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    forward = compiled if way == "compiled" else model
    got = gradients(forward, state=state.restarted([1]), return_state=True)
    torch.testing.assert_close(got, expected)


def test_what_a_state_cannot_continue_is_refused():
    model, ids = of_every_kind(), tokens(2, 4)
    state = model(ids, attention_mask=torch.ones_like(ids), return_state=True).state
    for name, given in {
        "attention_mask": dict(attention_mask=torch.ones_like(ids).triu()),
        "position_ids": dict(position_ids=torch.arange(4)[None]),
        "seq_idx": dict(seq_idx=ids),
        "no cache": dict(past_key_values=SDMHybridCache()),
        "1 rows": dict(input_ids=ids[:1]),
    }.items():
        with pytest.raises(ValueError, match=name):
            model(**dict(input_ids=ids, state=state) | given)
    model.config.sliding_window = 9
    with pytest.raises(ValueError, match="this config"):
        model(ids, state=state)
