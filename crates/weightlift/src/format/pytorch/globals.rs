//! The globals (classes and functions) that a pickle may name. Each is treated as data: none is imported or called.

use std::fmt;

use crate::base::error::ErrorCode;
use crate::format::dtype::Dtype;
use crate::format::reader::lossy;
use crate::format::{ParseStop, Parsed, fail};

/// A known global, classified by what it would do if Python called it.
#[derive(Debug, Clone, Copy)]
pub(super) enum Global {
    OrderedDict,
    Size,
    /// Rebuilds a tensor in its storage's dtype.
    Tensor,
    /// Rebuilds a tensor in the dtype that it is given.
    TypedTensor,
    /// Wraps its first argument, a tensor, in a `Parameter`.
    Parameter,
    /// Moves its first argument to a device, in the dtype that it is given.
    DeviceTensor,
    /// Calls its first argument with its third, and adds attributes.
    WithAttributes,
    /// Rebuilds a tensor that cannot be loaded. The text describes it in the error, as in "as a sparse tensor".
    Unloadable(&'static str),
    /// A storage class, with its dtype (`None` if that cannot be loaded) and the size of an element in bytes.
    Storage(Option<Dtype>, u8),
    Dtype(Dtype),
    /// A value that holds no weights, or a function that makes one.
    Inert,
}

/// The module and name by which a pickle refers to a class or function.
pub(super) struct GlobalName<'a> {
    pub(super) module: &'a [u8],
    pub(super) name: &'a [u8],
}

impl fmt::Display for GlobalName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", lossy(self.module), lossy(self.name))
    }
}

/// Modules that run programs or code, or reach files and networks. A trainer has no reason to save a call into one.
const DANGEROUS_MODULES: &str = "\
    aiohttp asyncio bdb builtin builtins cloudpickle code codeop commands compileall cProfile cPickle ctypes \
    dill doctest ensurepip ftplib http httplib httpx imp importlib joblib marshal multiprocessing nt operator os pdb \
    pickle pip pkgutil popen2 posix posixsubprocess profile pty pydoc requests runpy shelve shutil signal smtplib \
    socket ssl subprocess sys telnetlib thread timeit trace urllib urllib2 urllib3 venv webbrowser zipimport";
/// Dangerous parts of other modules. Each is a prefix, which matches every name that starts with it.
const DANGEROUS_NAMES: &str = "\
    _io.FileIO _io.open io.FileIO io.open numpy.f2py numpy.load numpy.testing pandas.read_pickle torch._dynamo \
    torch._inductor torch.hub torch.jit torch.load torch.serialization.load torch.storage._load_from_bytes \
    torch.utils.bottleneck torch.utils.collect_env types.CodeType types.FunctionType";

/// Looks up a global. Returns `None` if it is unknown, and fails if it is dangerous, since no checkpoint needs those.
pub(super) fn find(global: &GlobalName<'_>) -> Parsed<Option<Global>> {
    let text = str::from_utf8(global.module).ok().zip(str::from_utf8(global.name).ok());
    match text.and_then(|(module, name)| allowed(module, name)) {
        None if is_dangerous(global) => Err(refuse_class(global)),
        known => Ok(known),
    }
}

fn is_dangerous(global: &GlobalName<'_>) -> bool {
    let (module, name) = (lossy(global.module), lossy(global.name));
    // Saved settings can name plain built-in types, as a `defaultdict(list)` does.
    let plain_types = "bool dict float int list long object range slice str tuple type unicode xrange";
    if matches!(&*module, "builtins" | "__builtin__") && plain_types.split(' ').any(|plain| plain == name) {
        return false;
    }
    // A dotted name reaches through a module's imports, as `argparse._os.system` does.
    let mut modules = module.split('.').take(1).chain(name.rsplit('.').skip(1));
    let is_listed = |part: &str| DANGEROUS_MODULES.split(' ').any(|listed| listed == part.trim_matches('_'));
    let full = global.to_string();
    modules.any(is_listed) || DANGEROUS_NAMES.split(' ').any(|start| full.starts_with(start))
}

/// The error for a pickle that cannot be loaded without calling `global`.
pub(super) fn refuse_class(global: &GlobalName<'_>) -> ParseStop {
    refuse(format_args!("`{global}`"))
}

/// The error for a pickle that cannot be loaded without running code. `what` names the code.
pub(super) fn refuse(what: impl fmt::Display) -> ParseStop {
    let hint =
        "weightlift runs no code from a file; if you trust this one, load it with torch and save only its tensors";
    fail(ErrorCode::UnsafePickle, format_args!("is a pickle that needs {what}, and so could run code"), hint)
}

/// Looks up a global in the allowlist.
fn allowed(module: &str, name: &str) -> Option<Global> {
    Some(match (module, name) {
        ("collections", "OrderedDict") => Global::OrderedDict,
        ("torch", "Size") => Global::Size,
        ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2") => Global::Tensor,
        ("torch._utils", "_rebuild_tensor_v3") => Global::TypedTensor,
        ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state")
        | ("torch.nn.parameter", "Parameter") => Global::Parameter,
        ("torch._utils", "_rebuild_device_tensor_from_cpu_tensor") => Global::DeviceTensor,
        ("torch._tensor", "_rebuild_from_type" | "_rebuild_from_type_v2") => Global::WithAttributes,
        ("torch._utils", "_rebuild_sparse_tensor") => Global::Unloadable("as a sparse tensor"),
        ("torch._utils", "_rebuild_nested_tensor") => Global::Unloadable("as a nested tensor"),
        ("torch._utils", "_rebuild_qtensor") => Global::Unloadable("in one of torch's quantized types"),
        ("torch._utils", "_rebuild_meta_tensor_no_storage") => Global::Unloadable("on the meta device, with no data"),
        ("torch.storage" | "torch", "UntypedStorage") => Global::Storage(Some(Dtype::U8), 1),
        ("torch" | "torch.cuda", _) if name.ends_with("Storage") => storage(name.strip_suffix("Storage")?)?,
        ("torch", _) => {
            dtype(name).map(Global::Dtype).or_else(|| INERT_IN_TORCH.contains(&name).then_some(Global::Inert))?
        }
        ("collections", "Counter")
        | ("torch.serialization", "_get_layout")
        | ("_codecs", "encode")
        | ("builtins" | "__builtin__", "set" | "frozenset" | "bytes" | "bytearray" | "complex") => Global::Inert,
        _ => return None,
    })
}

/// Names in the module `torch` that hold no weights: classes, quantization schemes and dtypes that cannot be loaded.
const INERT_IN_TORCH: &[&str] = &[
    "Tensor",
    "device",
    "per_tensor_affine",
    "per_tensor_symmetric",
    "per_channel_affine",
    "per_channel_symmetric",
    "per_channel_affine_float_qparams",
    "qint8",
    "qint32",
    "quint8",
    "quint4x2",
    "quint2x4",
    "complex32",
    "bcomplex32",
    "float8_e5m3fnu",
    "bits8",
    "bits16",
    "bits1x8",
    "bits2x4",
    "bits4x2",
];

/// Returns the storage class that torch names `{kind}Storage`.
fn storage(kind: &str) -> Option<Global> {
    let dtype = match kind {
        "Bool" => Dtype::BOOL,
        "Byte" => Dtype::U8,
        "Char" => Dtype::I8,
        "Short" => Dtype::I16,
        "Int" => Dtype::I32,
        "Long" => Dtype::I64,
        "Half" => Dtype::F16,
        "BFloat16" => Dtype::BF16,
        "Float" => Dtype::F32,
        "Double" => Dtype::F64,
        "ComplexFloat" => Dtype::C64,
        "ComplexDouble" => Dtype::C128,
        "QInt8" | "QUInt8" | "QUInt4x2" | "QUInt2x4" => return Some(Global::Storage(None, 1)),
        "QInt32" => return Some(Global::Storage(None, 4)),
        _ => return None,
    };
    Some(Global::Storage(Some(dtype), dtype.element_size() as u8))
}

/// Returns the dtype that torch names `torch.{name}`.
pub(in crate::format) fn dtype(name: &str) -> Option<Dtype> {
    Some(match name {
        "bool" => Dtype::BOOL,
        "uint8" => Dtype::U8,
        "int8" => Dtype::I8,
        "uint16" => Dtype::U16,
        "int16" => Dtype::I16,
        "uint32" => Dtype::U32,
        "int32" => Dtype::I32,
        "uint64" => Dtype::U64,
        "int64" => Dtype::I64,
        "float16" => Dtype::F16,
        "bfloat16" => Dtype::BF16,
        "float32" => Dtype::F32,
        "float64" => Dtype::F64,
        "complex64" => Dtype::C64,
        "complex128" => Dtype::C128,
        "float8_e4m3fn" => Dtype::F8_E4M3,
        "float8_e5m2" => Dtype::F8_E5M2,
        "float8_e8m0fnu" => Dtype::F8_E8M0,
        "float8_e4m3fnuz" => Dtype::F8_E4M3FNUZ,
        "float8_e5m2fnuz" => Dtype::F8_E5M2FNUZ,
        "float4_e2m1fn_x2" => Dtype::F4,
        _ => return None,
    })
}
