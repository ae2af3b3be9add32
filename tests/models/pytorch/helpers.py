import torch


def compute_expected_scores(module, uint8_images, mean=0.0, std=1.0):
    with torch.no_grad():
        return module.eval()((torch.tensor(uint8_images) / 255 - mean) / std).numpy()


def capture_state(module):
    tensors = [*module.parameters(), *module.buffers()]
    return (
        [submodule.training for submodule in module.modules()],
        [(t.data_ptr(), t.stride(), t.requires_grad, t.grad, t.tolist()) for t in tensors],
        torch.get_num_threads(),
    )


def save_pt2(module, path, dynamic=True):
    shapes = ({0: torch.export.Dim("n", max=64)},) if dynamic else None
    torch.export.save(
        torch.export.export(module, (torch.rand(4, 3, 8, 10),), dynamic_shapes=shapes), path
    )
    return path
