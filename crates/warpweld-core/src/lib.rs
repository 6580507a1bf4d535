//! Weight formats, model plans and the reference that Warpweld's back ends are held to.
