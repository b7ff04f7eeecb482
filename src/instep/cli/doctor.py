"""`instep doctor`."""

from instep.cli import outputs
from instep.cli.usage import Parser, UsageError


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="instep doctor", description="Test that this PyTorch's random generators and kernels are deterministic."
    )
    parser.add_argument("--device", action="append", help="test only this one, such as cpu or cuda:1; may be repeated")
    outputs.add_flags(parser)
    options = parser.parse_args(argv)

    from instep import doctor  # imports torch, which --help must not

    present = doctor.devices()
    for name in options.device or ():
        if not any(name in (str(device), device.type) for device in present):
            raise UsageError(f"there is no device {name!r}; torch sees {', '.join(map(str, present))}")
    chosen = [each for each in present if not options.device or {str(each), each.type} & {*options.device}]
    return outputs.deliver(doctor.examine(chosen), options)
