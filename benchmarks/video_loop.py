"""The baseline for video: PyAV decodes, and PyTorch classifies a frame of each second."""

import csv
import sys
from itertools import islice

import av
import timm
import torch

BATCH_SIZE = 4


def sampled(path):
    with av.open(path) as container:
        container.streams.video[0].thread_type = "AUTO"
        due_s = 0
        for number, frame in enumerate(container.decode(video=0)):
            if frame.time >= due_s - 1e-6:
                due_s += 1
                yield number, frame.to_image()


def main(path, output):
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    frames = sampled(path)
    with open(output, "w", newline="") as file, torch.inference_mode():
        writer = csv.writer(file)
        writer.writerow(["frame", "class_index"])
        while batch := list(islice(frames, BATCH_SIZE)):
            logits = model(torch.stack([transform(image) for _, image in batch]))
            writer.writerows(zip([n for n, _ in batch], logits.argmax(1).tolist(), strict=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
