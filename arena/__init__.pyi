from .api.attack import Attack as Attack
from .api.attack import Preparation as Preparation
from .api.audit_views import AttributeView as AttributeView
from .api.audit_views import LinkageView as LinkageView
from .api.context import Context as Context
from .api.dataset import Dataset as Dataset
from .api.defense import Defense as Defense
from .api.defense import DefenseContext as DefenseContext
from .api.defense import Phase as Phase
from .api.defense import Reply as Reply
from .api.defense import Step as Step
from .api.images import Images as Images
from .api.losses import add_loss as add_loss
from .api.model import Model as Model
from .api.model import SplitModel as SplitModel
from .api.score import Score as Score
from .api.servers import Forger as Forger
from .api.servers import ForgeView as ForgeView
from .api.servers import Turn as Turn
from .api.servers import Watcher as Watcher
from .api.servers import WatchView as WatchView
from .api.views import ActivationView as ActivationView
from .api.views import ArchitectureView as ArchitectureView
from .api.views import ClassView as ClassView
from .api.views import LabelView as LabelView
from .api.views import PriorView as PriorView
from .auditing.run import audit as audit
from .engine.tournament import tournament as tournament
from .errors import InputError as InputError
from .errors import require as require
from .exporting.frames import Results as Results
from .exporting.frames import results as results
from .plugins.checks import check as check
from .plugins.registry import register as register
from .plugins.trained import TrainedModel as TrainedModel

__version__: str
_IMPORTED_AT: float
