"""The baseline: the DataLoader loop that a user would write. It imports nothing of Shoal."""

import argparse
import csv
import time
from pathlib import Path

import timm
import torch
from PIL import Image

SWEEP_PHOTOS = 64


class Photos(torch.utils.data.Dataset):
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


def batches_for(model, paths, batch_size, **options):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return torch.utils.data.DataLoader(Photos(paths, transform), batch_size, **options)


def top_five(logits):
    scores, classes = logits.softmax(1).topk(5)
    return zip(classes.tolist(), scores.tolist(), strict=True)


def classify(model, paths, batch_size, loaders):
    with torch.inference_mode():
        for batch in batches_for(model, paths, batch_size, num_workers=loaders):
            yield from top_five(model(batch))


def classify_in_half(model, paths, batch_size, loaders):
    """With what PyTorch's tuning guide advises for a GPU."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    model = model.to(device, memory_format=torch.channels_last)
    with torch.inference_mode(), torch.autocast(device):
        for batch in batches_for(model, paths, batch_size, num_workers=loaders, pin_memory=True):
            images = batch.to(device, non_blocking=True, memory_format=torch.channels_last)
            yield from top_five(model(images).float())


def sweep(model, paths):
    """Print the best batch size, and the best number of loader processes for it."""

    def best(settings):
        seconds = dict.fromkeys(settings, 0.0)
        for setting in [*settings, *reversed(settings)]:
            began = time.perf_counter()
            list(classify(model, paths[:SWEEP_PHOTOS], *setting))
            seconds[setting] += time.perf_counter() - began
        return min(seconds, key=seconds.get)

    list(classify(model, paths[:8], 4, 0))
    batch_size, _ = best([(size, 1) for size in (1, 2, 4, 8, 16, 32)])
    print(*best([(batch_size, loaders) for loaders in (0, 1, 2)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("output", type=Path, nargs="?", help="without one, sweep the settings")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--loaders", type=int, default=1)
    parser.add_argument("--model", default="resnet50.a1_in1k")
    parser.add_argument("--weights", help="a file to use instead of the published weights")
    parser.add_argument("--half", action="store_true", help="in half precision, on a GPU if any")
    args = parser.parse_args()
    model = timm.create_model(args.model, not args.weights, checkpoint_path=args.weights).eval()
    run = classify_in_half if args.half else classify
    paths = sorted(args.photos.iterdir())
    if args.output is None:
        sweep(model, paths)
        return
    with args.output.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "class_index", "score", "score_2"])
        answers = run(model, paths, args.batch_size, args.loaders)
        for path, (classes, scores) in zip(paths, answers, strict=True):
            writer.writerow([path, classes[0], *scores[:2]])


if __name__ == "__main__":
    main()
