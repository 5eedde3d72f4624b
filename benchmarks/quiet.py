"""The other trainers with nothing switched on that costs time, looks for a cluster or reports."""

import logging
import warnings


def lightning_trainer(**options):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    settings = {
        "accelerator": "cpu",
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "logger": False,
        # Naming the environment keeps Lightning from looking for Slurm, LSF or MPI.
        "plugins": [LightningEnvironment()],
    }
    return lightning.Trainer(**settings | options)


def hugging_face_trainer(arguments, **options):
    import transformers

    settings = {
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "logging_nan_inf_filter": False,
        "logging_strategy": "no",
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "remove_unused_columns": False,
        "report_to": "none",
        "save_strategy": "no",
        "use_cpu": True,
    }
    trainer = transformers.Trainer(
        args=transformers.TrainingArguments(**settings | arguments), **options
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer
