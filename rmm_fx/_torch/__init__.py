"""Every private torch name that this package uses, and every workaround for torch.

Names are looked up on first use: importing Dynamo takes seconds and sets an environment variable,
and `import rmm_fx` must do neither.
"""

from rmm_fx._torch.aot import *
from rmm_fx._torch.autograd import *
from rmm_fx._torch.dynamo import *
from rmm_fx._torch.graphs import *
from rmm_fx._torch.inductor import *
from rmm_fx._torch.lookup import *
from rmm_fx._torch.modules import *
from rmm_fx._torch.shapes import *
from rmm_fx._torch.subclass import *
