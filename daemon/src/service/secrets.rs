//! Refuses a profile whose secrets could not be sent.

use emberd_proto::api::Failure;

use crate::config::Settings;

pub(super) fn check(settings: &Settings) -> Result<(), Failure> {
    for (name, profile) in &settings.profiles {
        for secret in &profile.grants.secrets {
            let context = format!("cannot use `profiles.{name}.secrets.{}`", secret.name);
            secret.value().map_err(|why| Failure::invalid(why.context(context)))?;
        }
    }
    Ok(())
}
