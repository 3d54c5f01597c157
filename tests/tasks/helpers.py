"""Takes an objective from rows to a Trainer, as a run does."""

import copy
from dataclasses import replace

import torch

from hfrecipes.api.plan import Planner
from hfrecipes.api.request import RunRequest, open_recipe
from hfrecipes.evaluate.scores import measure, with_reference
from hfrecipes.train.arguments import build_arguments
from hfrecipes.train.runner import Job, build_trainer, load_for_training

SCRATCH = {"model.width": 32, "model.depth": 2, "model.heads": 2, "model.dropout": 0}


def plan_for(recipe, rows, **settings):
    file = open_recipe(recipe)
    settings = {"use_cpu": True, "bf16": False, **settings}
    return Planner(RunRequest(file, settings, rows, rows)).plan()


def model_for(plan):
    """With no dropout, and with no layer left at zero, where a wrong gradient would not show."""
    model = load_for_training(plan.train, torch.float32)
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad and not weight.any():
            weight.data.normal_(0, 0.05)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        elif isinstance(module, torch.nn.MultiheadAttention):
            module.dropout = 0.0
    return model


def one_step(plan, folder, **settings):
    """The weights after one step of plain SGD, and the metrics before it."""
    training = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1, "use_cpu": True}
    training |= {"lr_scheduler_type": "constant", "save_strategy": "no"}
    arguments = build_arguments(training | settings, folder)
    model, scored = model_for(plan), copy.copy(plan.scored)
    scored.recipe = replace(plan.recipe, training=settings)
    train = with_reference(model, plan.train) if plan.task.needs_reference else plan.train
    with build_trainer(model, arguments, Job(train, plan.scored, {"disable_tqdm": True})) as trainer:
        metrics = measure(model, scored, "").metrics
        trainer.train()
    return model.state_dict(), metrics


def batch_of(examples, numbers=None):
    return examples.batch(numbers or range(len(examples)), "cpu")
