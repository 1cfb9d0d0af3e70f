"""Commands and their results are plain JSON, and need no panel."""

import json

import workbench as wb
from tests.engine.plain import fit, network, trainer_for
from workbench.commands import carry_out


def test_commands_survive_a_trip_through_json():
    trainer = trainer_for(network(), gpu=wb.SimulatedGPU(skew={"addmm": 2.0}))
    run = fit(trainer)

    def send(**command):
        carry_out(json.loads(json.dumps(command)), run, trainer)
        return json.loads(json.dumps(run._record.attachments, allow_nan=False))

    send(action="learning_rate", value="0.5")
    assert trainer.optimizer.learning_rate.item() == 0.5
    send(action="place", layer="<loss>", op=None, device="cpu")
    assert send(action="check")["check"]["first"]["op"] == "addmm"
    assert send(action="apply")["check"]["applied"]
    assert [rule["layers"] for rule in trainer.placement["rules"]] == [
        "<loss>",
        "layers.0",
        "layers.1",
    ]
    assert send(action="unheard of").keys() == {"check"}
