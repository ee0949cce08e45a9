//! The figures and warnings of one load.

use pyo3::prelude::*;
use pyo3::types::PyDict;

#[pyclass(frozen, module = "weightlift._native")]
pub(crate) struct Reporter(pub(crate) weightlift::Reporter);

#[pymethods]
impl Reporter {
    /// Returns the package's `Report`, with the figures so far.
    fn report<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let report = self.0.report();
        let phases = PyDict::new(py);
        for (name, time) in [("resolve", report.resolve), ("headers", report.headers), ("read", report.read)] {
            phases.set_item(name, time.as_secs_f64())?;
        }
        let fields = PyDict::new(py);
        fields.set_item("phases", phases)?;
        fields.set_item("tensors", report.tensors)?;
        fields.set_item("bytes", report.bytes)?;
        fields.set_item("bytes_read", report.bytes_read)?;
        fields.set_item("bytes_cached", report.bytes_cached)?;
        fields.set_item("bytes_from_shared", report.bytes_from_shared)?;
        fields.set_item("bytes_to_shared", report.bytes_to_shared)?;
        fields.set_item("bytes_gds", report.bytes_gds)?;
        fields.set_item("requests", report.requests)?;
        fields.set_item("retries", report.retries)?;
        fields.set_item("hedges", report.hedges)?;
        fields.set_item("cache_hits", report.cache_hits)?;
        fields.set_item("verified", report.verified)?;
        fields.set_item("limited_by", report.limited_by.map(weightlift::Bottleneck::as_str))?;
        py.import("weightlift._records")?.call_method("Report", (), Some(&fields))
    }

    /// The code and the message of each warning so far.
    fn warnings(&self) -> Vec<(String, String)> {
        self.0.report().warnings.iter().map(|warning| (warning.code().into(), warning.message().into())).collect()
    }
}
