//! `podpath report` on a large capture.

pub fn measure(_: Option<&std::path::Path>, _: &mut crate::table::Table) -> anyhow::Result<()> {
    anyhow::bail!("this part is not built yet")
}
