from .auditing.run import audit as audit
from .checking import check as check
from .contracts.attack import Attack as Attack
from .contracts.attack import Preparation as Preparation
from .contracts.audit_views import AttributeView as AttributeView
from .contracts.audit_views import LinkageView as LinkageView
from .contracts.context import Context as Context
from .contracts.dataset import Dataset as Dataset
from .contracts.defense import Defense as Defense
from .contracts.defense import DefenseContext as DefenseContext
from .contracts.defense import Phase as Phase
from .contracts.defense import Reply as Reply
from .contracts.defense import Step as Step
from .contracts.images import Images as Images
from .contracts.model import Model as Model
from .contracts.model import SplitModel as SplitModel
from .contracts.score import Score as Score
from .contracts.servers import Forger as Forger
from .contracts.servers import ForgeView as ForgeView
from .contracts.servers import Turn as Turn
from .contracts.servers import Watcher as Watcher
from .contracts.servers import WatchView as WatchView
from .contracts.views import ActivationView as ActivationView
from .contracts.views import ArchitectureView as ArchitectureView
from .contracts.views import ClassView as ClassView
from .contracts.views import LabelView as LabelView
from .contracts.views import PriorView as PriorView
from .errors import InputError as InputError
from .errors import require as require
from .exporting.frames import Results as Results
from .exporting.frames import results as results
from .play import tournament as tournament
from .plugins.registry import register as register

__version__: str
_IMPORTED_AT: float
