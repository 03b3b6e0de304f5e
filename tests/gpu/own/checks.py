import torch
import torch.nn.functional as F


def check_tiles(kernel, dtype):
    """What lies outside the tensor map reads as 0. The last tensor is large enough to set another flag."""
    for rows, columns in ((1, 8), (13, 40), (1000, 4104)):
        x = torch.randn(rows, columns + 8, device="cuda", dtype=getattr(torch, dtype.lower()))[:, :columns]
        padded = F.pad(x, (0, -columns % 32, 0, -rows % 8))
        kernel(x, out := torch.full_like(padded, 7))
        assert torch.equal(out, padded)


def check_coordinates(kernel):
    def doubled(x):
        out = torch.empty_like(x)
        kernel(out)
        return 2 * out + x

    compiled = torch.compile(doubled, fullgraph=True, dynamic=True)
    for function in (compiled, doubled):
        for rows, columns in ((3, 16), (1000, 24), (4097, 64)):
            x = torch.ones(rows, columns, device="cuda")
            places = 100 * torch.arange(rows, device="cuda")[:, None] + torch.arange(columns, device="cuda")
            torch.testing.assert_close(function(x), 2 * places * columns**-0.5 + 1)
