"""How much of pretrained DistilBERT's weights ``kroneckerize`` discards at 4 summands."""

import statistics

from transformers import AutoModel

from lightning_spectral import kroneckerize


def main() -> None:
    model = AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
    errors = [conversion.relative_error for conversion in kroneckerize(model, "*", summands=4).values()]
    print(f"{len(errors)} layers, relative error: median {statistics.median(errors):.3f}, min {min(errors):.3f}")


if __name__ == "__main__":
    main()
