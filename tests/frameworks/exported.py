"""Acting from an ONNX file, as a deployment would."""

import numpy as np
import onnxruntime


class Exported:
    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        self.state = None

    def act(self, obs):
        inputs = dict(obs) if isinstance(obs, dict) else {"obs": obs}
        states = [each for each in self.session.get_inputs() if each.name.startswith("state_in")]
        if self.state is None:
            rows = len(next(iter(inputs.values())))
            self.state = [np.zeros((rows, *each.shape[1:]), np.float32) for each in states]
        inputs.update({each.name: values for each, values in zip(states, self.state, strict=True)})
        actions, *self.state = self.session.run(None, inputs)
        return actions
