"""What programs call and users store keeps working. Add to tests/released, and never edit it."""

from pathlib import Path

import torch

import sdm_ops

from .compare import assert_close

RELEASED = Path(__file__).parent / "released"
STORED = torch.load(RELEASED / "stored_0.1.0.pt", weights_only=True)


def test_every_op_is_recorded_and_still_takes_its_released_arguments():
    schemas = list(map(torch._C.parse_schema, (RELEASED / "schemas.txt").read_text().splitlines()))
    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("sdm::")}
    assert {schema.name for schema in schemas} == registered
    for released in schemas:
        current = getattr(torch.ops.sdm, released.name[5:]).default._schema
        assert current.is_backward_compatible_with(released), released


def test_a_stored_layout_multiplies(device):
    layout, kept = STORED["layout"].to(device), STORED["mask"].kron(torch.ones(1, 16, 16))
    a, b = torch.randn(1, 2, 48, 144), torch.randn(1, 2, 144, 8)
    got = sdm_ops.blocksparse_dsd(layout.pack(a.to(device)), b.to(device), layout)
    assert_close(got, (a * kept).double() @ b.double())


def test_a_stored_fp8_layer_loads():
    stored, blank = STORED["fp8_linear"], sdm_ops.fp8_quantize(torch.zeros(16, 144), 128)
    layer = sdm_ops.FP8Linear.from_quantized(*blank, torch.zeros(16))
    layer.load_state_dict(stored)
    weight = stored["weight"].double() * stored["weight_scale_inv"][0, torch.arange(144) // 128]
    assert_close(layer(torch.eye(144)), weight.T + stored["bias"])
